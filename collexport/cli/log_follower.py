"""Prints what a job's hub has to say while `collexport run` runs the job, and then the final report.

Each rank names its hub through a pipe. We follow the hub of each rank 0, which then gives its messages to us
and not to a rank: so they are printed once, wherever the job's own output goes.
"""

import json
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from collexport.cli.exit_codes import say
from collexport.cli.hub_client import read_json, request
from collexport.export import text
from collexport.protocol.wire import FOLLOW_PATH, FollowResponse, HubAddress
from collexport.report import ENDED_STATES, Report, parse_report

POLL_SECONDS = 0.25
# How long after the command's end we wait for the verdict. The hub of a very short job is still loading.
FINISH_SECONDS = 10.0
# A rank may yet exit with an error after it has said that it has finished.
AFTERWORD_SECONDS = 3.0
NOBODY = (
    "nothing was monitored: no process on this node called torch.distributed.init_process_group. If one did, "
    "install collexport in its Python, and let the command keep PYTHONPATH's first folder in front."
)


class Following:
    def __init__(self, pipe: Path) -> None:
        self.pipe = pipe
        os.mkfifo(pipe, 0o600)
        self._fd = os.open(pipe, os.O_RDWR)
        self._followers: dict[HubAddress, _Follower] = {}
        self._saw_a_rank = False
        self._command_over = threading.Event()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def finish(self, is_interrupted: Callable[[], bool]) -> None:
        os.write(self._fd, b"\n")
        self._listener.join()
        time.sleep(POLL_SECONDS * bool(self._followers))  # for the hub to see how the ranks have exited
        self._command_over.set()
        followers, deadline = list(self._followers.values()), time.monotonic() + FINISH_SECONDS
        while any(f.is_alive() for f in followers) and time.monotonic() < deadline and not is_interrupted():
            time.sleep(0.02)

        # Of earlier attempts, only those that have something to tell.
        for follower in followers:
            if follower.report and (follower.report.findings or follower is followers[-1]):
                say(f"the final report:\n{text.full(follower.report)}")
        if followers and followers[-1].report is None:
            say(f"there is no final report: the hub did not answer ({followers[-1].problem}).")
        elif not self._saw_a_rank:
            say(NOBODY)

    def _listen(self) -> None:
        with open(self._fd, "rb", closefd=False) as pipe:
            for line in iter(pipe.readline, b"\n"):
                self._saw_a_rank = True
                with suppress(TypeError, ValueError):
                    sighting = HubAddress(*json.loads(line))
                    if sighting.rank == 0 and sighting not in self._followers:
                        self._followers[sighting] = _Follower(sighting, self._command_over)
                        self._followers[sighting].start()


class _Follower(threading.Thread):
    def __init__(self, sighting: HubAddress, command_over: threading.Event) -> None:
        super().__init__(daemon=True)
        self.report: Report | None = None
        self.problem = "timed out"
        self._sighting = sighting
        self._command_over = command_over
        self._logged = ""

    def run(self) -> None:
        unsettled_at = time.monotonic()
        while True:
            is_last_call = self._command_over.is_set()
            try:
                if not self._ask():
                    unsettled_at = time.monotonic()
                elif is_last_call or time.monotonic() - unsettled_at > AFTERWORD_SECONDS:
                    return
            except (OSError, LookupError, TypeError, ValueError) as error:
                self.problem = str(error)
                if is_last_call or (self.report and self.report.state in ENDED_STATES):
                    return
            time.sleep(POLL_SECONDS)

    def _ask(self) -> bool:
        """Whether the run is over, and the hub has done all that it had to."""
        hub = self._sighting
        query = {"member": hub.member, "logged": self._logged}
        with request("POST", hub.url + FOLLOW_PATH, query, hub.token, FINISH_SECONDS) as response:
            if not response.is_success:
                raise ConnectionError(response.reason_phrase)
            bulletin = FollowResponse(**read_json(response))
        for self._logged, _, message in bulletin.messages:
            say(message)
        self.report = parse_report(bulletin.report)
        return bulletin.is_settled
