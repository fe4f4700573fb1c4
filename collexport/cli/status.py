"""Show the live report. Exits with 0 if there is no finding, 1 if there is one, 2 if it cannot tell."""

import argparse
import http.client
import json
import urllib.error
import urllib.request
from typing import get_args
from urllib.parse import urlencode

from collexport.cli.outcome import COULD_NOT_TELL, FINDING, NO_FINDING, CommandError, settings
from collexport.export import text
from collexport.report import Kind, Report, parse_report

TIMEOUT_SECONDS = 10.0
KINDS = get_args(Kind)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "url", nargs="?", metavar="URL", help="the hub (default: COLLEXPORT_HUB, else COLLEXPORT_LISTEN)"
    )
    parser.add_argument("--job", help="the name or run id of a job, on a hub with several")
    parser.add_argument(
        "--fail-on",
        type=_kinds,
        default=KINDS,
        metavar="KIND,...",
        help=f"exit with 1 only for these of {','.join(KINDS)}",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(arguments: argparse.Namespace) -> int:
    defaults = settings()
    report = fetch(arguments.url or defaults.hub or defaults.listen, arguments.job)
    print(json.dumps(report.to_dict(), indent=2) if arguments.json else text.full(report))
    if any(finding.kind in arguments.fail_on for finding in report.findings):
        return FINDING
    return (
        NO_FINDING
        if report.findings or report.state in ("healthy", "finished", "stopped")
        else COULD_NOT_TELL
    )


def _kinds(value: str) -> list[str]:
    kinds = [kind.strip() for kind in value.split(",")]
    for kind in kinds:
        if kind not in KINDS:
            raise argparse.ArgumentTypeError(f"{kind!r} is no kind of finding. Allowed: {', '.join(KINDS)}")
    return kinds


def fetch(hub: str, job: str | None = None) -> Report:
    base = (hub if "://" in hub else f"http://{hub}").rstrip("/").removesuffix("/status")
    if not base.startswith(("http://", "https://")):
        raise CommandError(f"{hub!r} is no hub's URL. It must start with http:// or https://.")
    url = f"{base}/status" + (f"?{urlencode({'job': job})}" if job else "")
    # Proxy variables are meant for the way out of a cluster, and a hub is inside.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    foreign = CommandError(f"what answers at {base} is no collexport hub. The job's log has the hub's URL.")
    try:
        try:
            with opener.open(url, timeout=TIMEOUT_SECONDS) as response:
                return parse_report(json.load(response))
        except urllib.error.HTTPError as error:
            if error.code == 409 or (error.code == 404 and job):
                raise CommandError(f"{json.load(error)['detail']} (with --job).") from None
            raise foreign from None
    except (OSError, http.client.InvalidURL) as error:
        raise CommandError(
            f"no hub answers at {base} ({getattr(error, 'reason', error)}). Run this on rank 0's node while "
            "a job with collexport.enable() is running, or give the hub's URL."
        ) from None
    except (http.client.HTTPException, LookupError, TypeError, ValueError):
        raise foreign from None
