"""Asks the hub, for the `collexport run` on any node, whether to end the job and whether it may exit."""

import threading
import time
from collections.abc import Callable, Sequence
from urllib.parse import urlencode

from collexport.cli.hub_client import read_json, request
from collexport.protocol.wire import WATCH_PATH, WATCH_SECONDS, HubAddress, WatchResponse

RETRY_SECONDS = 1.0
POLL_SECONDS = 0.25
ANSWER_SECONDS = 5.0
# After the command has failed, we wait up to this long for the verdict to be recorded and posted.
VERDICT_SECONDS = 10.0


class JobWatcher:
    """`latest` gives what a rank of this node has sent last, and so leads to the latest attempt."""

    def __init__(self, latest: Callable[[], HubAddress | None], stop_on: Sequence[str]) -> None:
        self.stop_reason: str | None = None
        self._latest = latest
        self._stop_on = ",".join(stop_on)
        if stop_on:
            threading.Thread(target=self._watch, daemon=True).start()

    def wait_for_verdict(self, is_interrupted: Callable[[], bool]) -> None:
        """A scheduler may answer our exit by killing the whole job, and its hub with it."""
        deadline = time.monotonic() + VERDICT_SECONDS - ANSWER_SECONDS
        while (answer := self._ask(waits=False)) and not answer.is_settled:
            if time.monotonic() > deadline or is_interrupted():
                return
            time.sleep(POLL_SECONDS)

    def _watch(self) -> None:
        while self.stop_reason is None:
            self._ask(waits=True)
            time.sleep(RETRY_SECONDS)

    def _ask(self, waits: bool) -> WatchResponse | None:
        if (hub := self._latest()) is None:
            return None
        query = urlencode({"rank": hub.rank, "member": hub.member, "stop_on": self._stop_on, "waits": waits})
        try:
            with request(
                "POST", f"{hub.url}{WATCH_PATH}?{query}", hub.token, ANSWER_SECONDS + WATCH_SECONDS * waits
            ) as response:
                answer = WatchResponse(**read_json(response))
        except (OSError, TypeError, ValueError):
            return None
        if self._stop_on and answer.stop_reason:
            self.stop_reason = str(answer.stop_reason)
        return answer
