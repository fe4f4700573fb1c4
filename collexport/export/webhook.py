"""Posts findings to a URL, as JSON that Slack accepts. The URL is a secret, so no message names it."""

import base64
import html
import json
import logging
import queue
import re
import ssl
import threading
import time
from collections.abc import Callable
from functools import partial
from urllib.parse import SplitResult, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

from collexport.analysis.rank_names import who
from collexport.export import text
from collexport.report import Finding, Report

TIMEOUT_SECONDS = 5.0
# These are the pauses before each retry. Slack takes one message a second, and refuses a burst.
RETRY_SECONDS = (1.0, 3.0)
MAX_WAITING = 256
# Slack splits a longer message.
MAX_TEXT_LENGTH = 3500
_FIELDS = ("id", "since", "kind", "ranks", "nodes", "cause", "lost_fraction", "where", "summary", "remedy")


def message(report: Report, finding: Finding) -> bytes:
    """Build the JSON body, in which `text` is for people and the finding's fields are for programs."""
    culprits = f", {who(finding.ranks, finding.nodes)}" if finding.ranks else ""
    head = f"collexport: job {report.job} (run {report.run_id}): {finding.kind}{culprits}"
    head += f", cause {finding.cause}" * (finding.cause != "unknown")
    body = {
        "text": _escape_for_chat(f"{text.printable(head)}\n{text.appeared(finding)}"),
        "mrkdwn": False,
        "unfurl_links": False,
        "job": report.job,
        "run_id": report.run_id,
        "attempt": report.attempt,
        **{name: getattr(finding, name) for name in _FIELDS},
    }
    return json.dumps(body).replace("<", r"\u003c").encode()


def _escape_for_chat(words: str) -> str:
    """Slack's links and mentions need `<`. Other chat servers also act on a bare `@channel`."""
    if len(words) > MAX_TEXT_LENGTH:  # The middle is cut, since the remedy is at the end.
        words = f"{words[: MAX_TEXT_LENGTH // 2]} … {words[-MAX_TEXT_LENGTH // 2 :]}"
    return re.sub(r"@(?=(all|channel|everyone|here)\b)", "@\N{ZERO WIDTH SPACE}", html.escape(words, False))


class Webhook:
    """Posts on a thread of its own, so that a dead endpoint never holds up the hub."""

    def __init__(self, url: str) -> None:
        import httpx  # It is slow to import, and most hubs have no webhook.

        self._url = urlsplit(url)
        self._headers = {"Content-Type": "application/json", "User-Agent": "collexport"}
        if self._url.username is not None:
            login = unquote(f"{self._url.username}:{self._url.password or ''}").encode()
            self._headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
        # Unlike httpx.Client, a transport logs no URL, follows no redirect and reads no proxy variable.
        # The context makes it trust the system's certificates, in place of those of certifi.
        self._open_transport = partial(httpx.HTTPTransport, verify=ssl.create_default_context())
        self._open_transport().close()  # This finishes the imports, for which an ending hub has no time.
        logging.getLogger("httpcore").setLevel(logging.INFO)  # At DEBUG it logs where a redirect leads.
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
            for pause in (*RETRY_SECONDS, None):
                problem, should_retry = self._send(body)
                if not should_retry or pause is None:
                    break
                time.sleep(pause)
            if problem:
                on_failure(problem)
            self._backlog.task_done()

    def _send(self, body: bytes) -> tuple[str | None, bool]:
        """Post once, and return what went wrong and whether to retry."""
        import httpx

        try:
            timeout = {"timeout": httpx.Timeout(TIMEOUT_SECONDS).as_dict()}
            url = self._url.geturl()
            request = httpx.Request("POST", url, headers=self._headers, content=body, extensions=timeout)
            with self._open_transport(proxy=_proxy_for(self._url)) as transport:
                status = transport.handle_request(request).status_code
        except httpx.TimeoutException:  # The post may well have arrived, so it is not repeated.
            return f"no answer in {TIMEOUT_SECONDS:g} s", False
        except Exception as error:  # A traceback would end the thread, and might quote the URL.
            return _os_message(error) or type(error).__name__, isinstance(error, httpx.TransportError)
        return None if 200 <= status < 300 else f"HTTP {status}", status == 429 or status >= 500


def _proxy_for(url: SplitResult) -> str | None:
    """Apply `http_proxy`, `https_proxy` and `no_proxy` by Python's rules. Loopback needs no proxy."""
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
