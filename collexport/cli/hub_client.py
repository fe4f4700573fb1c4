"""The command line's HTTP client for a hub."""

import functools
import json
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlencode

from pydantic import TypeAdapter

from collexport.cli.output import CommandError
from collexport.export.heat_map import HeatMap
from collexport.export.job_list import Entry
from collexport.protocol.wire import VERSION_HEADER
from collexport.report import Report, parse_report

if TYPE_CHECKING:
    import httpx

TIMEOUT_SECONDS = 10.0
MAX_REDIRECTS = 10
MAX_REFUSAL_BYTES = 1000

T = TypeVar("T")

# We trust the system's certificate authorities and SSL_CERT_FILE, where httpx would take certifi's.
_tls_context = functools.cache(ssl.create_default_context)


class Unauthorized(CommandError):
    """The hub wants its read token, or has refused the one that it got."""


class HubUnreachable(CommandError):
    """Nothing listens at the hub's URL, or it does not answer in time."""


@dataclass(frozen=True)
class PageData:
    """The data that the hub's page shows beside the report."""

    heat: HeatMap | None = None
    warning: str | None = None  # This explains why the report is stale.


@contextmanager
def request(method: str, url: str, token: str | None, seconds: float) -> Iterator["httpx.Response"]:
    """Yields the response with its body unread. Raises OSError for no answer, ValueError for a bad one."""
    import httpx  # It is slow to import, and most commands ask no hub.

    headers = {"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {token}"} if token else {})
    # Plain HTTP needs no certificates, and loading them is slow and can fail.
    verify = not url.startswith("http://") and _tls_context()
    try:
        # Proxy variables are meant for the way out of a cluster, and a hub is inside.
        with httpx.stream(method, url, headers=headers, timeout=seconds, verify=verify, trust_env=False) as r:
            yield r
    except (httpx.NetworkError, httpx.TimeoutException, httpx.InvalidURL) as error:
        raise ConnectionError(error) from None
    except httpx.HTTPError as error:
        # httpx has one class for a connection that was closed unanswered and for an answer that is not HTTP.
        raise (ConnectionError if "disconnected" in str(error) else ValueError)(error) from None


def read_json(response: "httpx.Response") -> Any:
    """Parses the body. It is never decompressed, since a small body could then fill the memory."""
    return json.loads(b"".join(response.iter_raw()))


class HubClient:
    """Reads a hub's reports. Each failure is a CommandError."""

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

    def page_data(self, run_id: str) -> PageData:
        return self._get("page.json", run_id, TypeAdapter(PageData).validate_python)

    def _get(self, route: str, job: str | None, parse: Callable[[Any], T]) -> T:
        url = f"{self.base}/{route}" + (f"?{urlencode({'job': job})}" if job else "")
        try:
            for redirects in range(MAX_REDIRECTS + 1):
                # We follow redirects ourselves, because httpx would take the token along on the same origin.
                with request("GET", url, None if redirects else self._token, self._seconds) as response:
                    status = response.status_code
                    if response.is_success:
                        return parse(read_json(response))
                    if status == 401:
                        raise Unauthorized(self._why_unauthorized(url if redirects else None))
                    if status == 409 or (status == 404 and job):
                        raise CommandError(f"{read_json(response)['detail']} (with --job).")
                    if status in (403, 421) and VERSION_HEADER in response.headers:
                        why = next(response.iter_raw(MAX_REFUSAL_BYTES), b"").decode(errors="replace")
                        raise CommandError(f"the hub at {self.base} has refused. {why}")
                    if status in (502, 503, 504):  # These come from a proxy in front of the hub.
                        raise ConnectionError(response.reason_phrase)
                    if response.next_request is None:
                        break
                    url = str(response.next_request.url)
        except OSError as error:
            raise HubUnreachable(
                f"no hub answers at {self.base} ({error}). Run this on rank 0's node "
                "while a job with collexport.enable() is running, or give the hub's URL."
            ) from None
        except (LookupError, TypeError, ValueError):
            pass
        raise CommandError(
            f"what answers at {self.base} is no collexport hub. The job's log has the hub's URL."
        )

    def _why_unauthorized(self, redirected_to: str | None) -> str:
        if redirected_to:
            return (
                f"{self.base} redirects to {redirected_to}, which wants a token. "
                "COLLEXPORT_READ_TOKEN follows no redirect, so give that hub's URL."
            )
        problem = "wants a token from readers" if self._token is None else "has refused the token"
        return f"the hub at {self.base} {problem}. Set COLLEXPORT_READ_TOKEN to the hub's."
