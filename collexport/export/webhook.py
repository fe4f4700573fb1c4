"""Posts findings and notices as JSON that Slack accepts. The URL is a secret, so no message names it."""

import html
import json
import logging
import queue
import re
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import NamedTuple
from urllib.parse import SplitResult, urlsplit
from urllib.request import getproxies, proxy_bypass

from collexport.analysis.rank_names import who
from collexport.export import text
from collexport.export.notices import STUCK_STATES, Notice
from collexport.report import Finding, Report

TIMEOUT_SECONDS = 5.0
# Slack takes one message a second, and refuses a burst.
PACE_SECONDS = 1.0
# These are the pauses before each retry after an error.
RETRY_SECONDS = (1.0, 3.0)
# An endpoint that only asks us to wait gets this long for one post, however many tries that takes.
MAX_WAIT_SECONDS = 600.0
MAX_WAITING = 256
# Slack splits a longer message.
MAX_TEXT_LENGTH = 3500
_FIELDS = ("id", "since", "kind", "ranks", "nodes", "cause", "lost_fraction", "where", "summary", "remedy")


def message(report: Report, news: Finding | Notice, page: str | None) -> bytes:
    """Build the JSON body, in which `text` is for people. A notice has the same fields as a finding."""
    if isinstance(news, Notice):
        head, words = news.kind, text.printable(f"{news.summary}.") + f"\n  {news.remedy}"
        blank = {"ranks": [], "nodes": [], "cause": "unknown", "lost_fraction": 0.0, "where": None}
        fields = {
            "id": news.kind,
            "since": report.generated_at,
            **blank,
            **news._asdict(),
            "remedy": news.remedy,
        }
    else:
        head, words = _heading(report, news), text.appeared(news)
        fields = {name: getattr(news, name) for name in _FIELDS}
    lines = [text.printable(f"collexport: job {report.job} (run {report.run_id}): {head}"), words, page]
    body = {
        "text": _escape_for_chat("\n".join(filter(None, lines))),
        "mrkdwn": False,
        "unfurl_links": False,
        "job": report.job,
        "run_id": report.run_id,
        "attempt": report.attempt,
        "scheduler_job_id": report.scheduler_job_id,
        "user": report.user,
        "state": report.state,
        "page": page,
        **fields,
    }
    return json.dumps(body).replace("<", r"\u003c").encode()


def _heading(report: Report, finding: Finding) -> str:
    is_long_wait = finding.kind == "hang" and report.state not in STUCK_STATES
    culprits = f", {who(finding.ranks, finding.nodes)}" if finding.ranks else ""
    cause = f", cause {finding.cause}" * (finding.cause != "unknown")
    return f"{'long wait' if is_long_wait else finding.kind}{culprits}{cause}"


def _escape_for_chat(words: str) -> str:
    """Slack's links and mentions need `<`. Other chat servers also act on a bare `@channel`."""
    if len(words) > MAX_TEXT_LENGTH:  # The middle is cut, since the remedy is at the end.
        words = f"{words[: MAX_TEXT_LENGTH // 2]} … {words[-MAX_TEXT_LENGTH // 2 :]}"
    return re.sub(r"@(?=(all|channel|everyone|here)\b)", "@\N{ZERO WIDTH SPACE}", html.escape(words, False))


class _Outcome(NamedTuple):
    problem: str | None
    should_retry: bool = False
    wait_seconds: float | None = None  # how long the endpoint has asked us to wait


class Webhook:
    """Posts on a thread of its own, so that a dead endpoint never holds up the hub."""

    def __init__(self, url: str) -> None:
        import httpx  # It is slow to import, and most hubs have no webhook.

        self._url = url
        self._open_client = partial(
            httpx.Client,
            headers={"Content-Type": "application/json", "User-Agent": "collexport"},
            verify=ssl.create_default_context(),  # the system's certificates, in place of those of certifi
            trust_env=False,
        )
        self._open_client().close()  # This finishes the imports, for which an ending hub has no time.
        for library in ("httpx", "httpcore"):  # Below this level they log the URL, and where it redirects.
            logging.getLogger(library).setLevel(logging.WARNING)
        self._next_post_at = 0.0
        self._backlog: queue.Queue[tuple[bytes, Callable[[str], None]]] = queue.Queue(MAX_WAITING)
        threading.Thread(target=self._run, daemon=True).start()

    @property
    def is_idle(self) -> bool:
        return not self._backlog.unfinished_tasks

    def post(self, body: bytes, on_failure: Callable[[str], None]) -> None:
        """Queue `body`. If it cannot be delivered, `on_failure` is called with the reason, on any thread."""
        try:
            self._backlog.put_nowait((body, on_failure))
        except queue.Full:
            on_failure("it does not keep up")

    def _run(self) -> None:
        while True:
            body, on_failure = self._backlog.get()
            if problem := self._deliver(body):
                on_failure(problem)
            self._backlog.task_done()

    def _deliver(self, body: bytes) -> str | None:
        """Post until the endpoint takes it or we give up, and return what went wrong."""
        pauses, deadline = iter(RETRY_SECONDS), max(time.monotonic(), self._next_post_at) + MAX_WAIT_SECONDS
        while True:
            time.sleep(max(0.0, self._next_post_at - time.monotonic()))
            problem, should_retry, pause = self._send(body)
            if should_retry and pause is None:
                pause = next(pauses, None)
            self._next_post_at = time.monotonic() + max(PACE_SECONDS, min(pause or 0.0, MAX_WAIT_SECONDS))
            if pause is None or self._next_post_at > deadline:
                return problem

    def _send(self, body: bytes) -> _Outcome:
        import httpx

        try:
            with (
                self._open_client(proxy=_proxy_for(urlsplit(self._url))) as client,
                client.stream("POST", self._url, content=body, timeout=TIMEOUT_SECONDS) as response,
            ):
                status, retry_after = response.status_code, response.headers.get("Retry-After", "")
        except httpx.TimeoutException:  # The post may well have arrived, so it is not repeated.
            return _Outcome(f"no answer in {TIMEOUT_SECONDS:g} s")
        except Exception as error:  # A traceback would end the thread, and might quote the URL.
            return _Outcome(
                _os_message(error) or type(error).__name__, isinstance(error, httpx.TransportError)
            )
        if status == 429 or status >= 500:
            return _Outcome(f"HTTP {status}", True, _seconds_until(retry_after))
        return _Outcome(None if 200 <= status < 300 else f"HTTP {status}")


def _seconds_until(retry_after: str) -> float | None:
    """The header holds either seconds or a date."""
    with suppress(OverflowError, ValueError):
        if retry_after.isdecimal():
            return float(retry_after)
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return None


def _proxy_for(url: SplitResult) -> str | None:
    """Apply `http_proxy`, `https_proxy` and `no_proxy` by Python's rules. Loopback needs no proxy.

    httpx's own choice would send loopback through the proxy, and fail on a SOCKS `all_proxy` even if unused.
    """
    is_loopback = re.fullmatch(r"localhost|127[.\d]+|::1", url.hostname or "")
    proxy = getproxies().get(url.scheme)
    if not proxy or is_loopback or proxy_bypass(url.netloc.rpartition("@")[2]):
        return None
    return proxy if "://" in proxy and url.scheme == "http" else f"http://{proxy.split('://')[-1]}"


def _os_message(error: BaseException | None) -> str | None:
    """Find the system's message behind an error of httpx, whose own message may quote the URL."""
    while error is not None and not isinstance(error, OSError):
        error = error.__cause__ or error.__context__
    return error.strerror if error else None
