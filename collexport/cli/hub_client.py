"""Asks a hub what it knows."""

import http.client
import json
import urllib.error
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import urlencode

from pydantic import TypeAdapter

from collexport.cli.exit_codes import CommandError
from collexport.export.heat_map import HeatMap
from collexport.export.job_list import Entry
from collexport.report import Report, parse_report

TIMEOUT_SECONDS = 10.0

T = TypeVar("T")


class Locked(CommandError):
    """The hub is there, and wants its read token."""


class NoAnswer(CommandError):
    """Nothing listens there, or it says nothing in time."""


@dataclass(frozen=True)
class Extras:
    """What the hub's page shows beside the report."""

    heat: HeatMap | None = None
    warning: str | None = None  # why the report is stale


def direct_opener() -> urllib.request.OpenerDirector:
    """Proxy variables are meant for the way out of a cluster, and a hub is inside."""
    return urllib.request.build_opener(urllib.request.ProxyHandler({}))


class HubReader:
    def __init__(self, url: str, token: str | None, seconds: float = TIMEOUT_SECONDS) -> None:
        self.base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/status")
        if not self.base.startswith(("http://", "https://")):
            raise CommandError(f"{url!r} is no hub's URL. It must start with http:// or https://.")
        self._token = token
        self._seconds = seconds

    def report(self, job: str | None) -> Report:
        return self._get("status", job, parse_report)

    def jobs(self) -> list[Entry]:
        return self._get("jobs", None, lambda data: TypeAdapter(list[Entry]).validate_python(data["jobs"]))

    def extras(self, run_id: str) -> Extras:
        """None from a hub of another release, since the route is no public one."""
        try:
            return self._get("page.json", run_id, TypeAdapter(Extras).validate_python)
        except NoAnswer:
            raise
        except CommandError:
            return Extras()

    def _get(self, route: str, job: str | None, parse: Callable[[Any], T]) -> T:
        base, opener = self.base, direct_opener()
        foreign = CommandError(
            f"what answers at {base} is no collexport hub. The job's log has the hub's URL."
        )
        try:
            request = urllib.request.Request(
                f"{base}/{route}" + (f"?{urlencode({'job': job})}" if job else "")
            )
            if self._token is not None:  # whoever a redirect names does not get it
                request.add_unredirected_header("Authorization", f"Bearer {self._token}")
            try:
                with opener.open(request, timeout=self._seconds) as response:
                    return parse(json.load(response))
            except urllib.error.HTTPError as error:
                if error.code == 401:
                    raise Locked(
                        self._refusal(None if error.url == request.full_url else error.url)
                    ) from None
                if error.code == 409 or (error.code == 404 and job):
                    raise CommandError(f"{json.load(error)['detail']} (with --job).") from None
                if error.code == 421:
                    raise CommandError(f"{json.load(error)['detail']}.") from None
                if error.code in (502, 503, 504):  # from a proxy in front of it
                    raise
                raise foreign from None
        except (OSError, http.client.InvalidURL) as error:
            raise NoAnswer(
                f"no hub answers at {base} ({getattr(error, 'reason', error)}). Run this on rank 0's node "
                "while a job with collexport.enable() is running, or give the hub's URL."
            ) from None
        except (http.client.HTTPException, LookupError, TypeError, ValueError):
            raise foreign from None

    def _refusal(self, redirected_to: str | None) -> str:
        if redirected_to is not None:
            return (
                f"{self.base} redirects to {redirected_to}, which wants a token. "
                "COLLEXPORT_READ_TOKEN follows no redirect, so give that hub's URL."
            )
        problem = "wants a token from readers" if self._token is None else "has refused the token"
        return f"the hub at {self.base} {problem}. Set COLLEXPORT_READ_TOKEN to the hub's."
