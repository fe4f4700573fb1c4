"""Prints the log messages of a job's hub while `collexport run` runs the job, and then the final report.

Each rank writes its hub's address to a pipe. We poll the hub of each rank 0, which then sends its messages to
us and not to a rank. So they are printed once, wherever the job's own output goes.
"""

import json
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode

from collexport.cli.hub_client import read_json, request
from collexport.cli.output import print_message
from collexport.export import text
from collexport.protocol.wire import FOLLOW_PATH, FollowResponse, HubAddress
from collexport.report import ENDED_STATES, Report, parse_report

POLL_SECONDS = 0.25
# We wait this long for the verdict after the command's end. The hub of a very short job is still loading.
FINISH_SECONDS = 10.0
# A rank may yet exit with an error after it has reported that it has finished.
LATE_EXIT_SECONDS = 3.0
NOTHING_MONITORED = (
    "nothing was monitored: no process on this node called torch.distributed.init_process_group. If one did, "
    "install collexport in its Python, and let the command keep PYTHONPATH's first folder in front."
)


class LogFollower:
    def __init__(self, pipe: Path) -> None:
        self.pipe = pipe
        os.mkfifo(pipe, 0o600)
        self._fd = os.open(pipe, os.O_RDWR)
        self._pollers: dict[HubAddress, _HubPoller] = {}
        self.latest: HubAddress | None = None  # of any rank
        self._saw_a_rank = False
        self._command_over = threading.Event()
        self._pipe_reader = threading.Thread(target=self._read_addresses, daemon=True)
        self._pipe_reader.start()

    def finish(self, is_interrupted: Callable[[], bool]) -> None:
        os.write(self._fd, b"\n")
        self._pipe_reader.join()
        time.sleep(POLL_SECONDS * bool(self._pollers))  # This lets the hub see how the ranks have exited.
        self._command_over.set()
        pollers, deadline = list(self._pollers.values()), time.monotonic() + FINISH_SECONDS
        while any(p.is_alive() for p in pollers) and time.monotonic() < deadline and not is_interrupted():
            time.sleep(0.02)

        # The report of an earlier attempt is printed only if it has findings.
        for poller in pollers:
            if poller.report and (poller.report.findings or poller is pollers[-1]):
                print_message(f"the final report:\n{text.full(poller.report)}")
        if pollers and pollers[-1].report is None:
            print_message(f"there is no final report: the hub did not answer ({pollers[-1].problem}).")
        elif not self._saw_a_rank:
            print_message(NOTHING_MONITORED)

    def _read_addresses(self) -> None:
        with open(self._fd, "rb", closefd=False) as pipe:
            for line in iter(pipe.readline, b"\n"):
                self._saw_a_rank = True
                with suppress(TypeError, ValueError):
                    self.latest = address = HubAddress(*json.loads(line))
                    if address.rank == 0 and address not in self._pollers:
                        self._pollers[address] = _HubPoller(address, self._command_over)
                        self._pollers[address].start()


class _HubPoller(threading.Thread):
    def __init__(self, address: HubAddress, command_over: threading.Event) -> None:
        super().__init__(daemon=True)
        self.report: Report | None = None
        self.problem = "timed out"
        self._address = address
        self._command_over = command_over
        self._logged = ""

    def run(self) -> None:
        unsettled_at = time.monotonic()
        while True:
            is_last_poll = self._command_over.is_set()
            try:
                if not self._poll():
                    unsettled_at = time.monotonic()
                elif is_last_poll or time.monotonic() - unsettled_at > LATE_EXIT_SECONDS:
                    return
            except (OSError, LookupError, TypeError, ValueError) as error:
                self.problem = str(error)
                if is_last_poll or (self.report and self.report.state in ENDED_STATES):
                    return
            time.sleep(POLL_SECONDS)

    def _poll(self) -> bool:
        """Prints the hub's new messages. Returns whether the run is over and the hub has no work left."""
        hub = self._address
        query = {"member": hub.member, "logged": self._logged}
        url = f"{hub.url}{FOLLOW_PATH}?{urlencode(query)}"
        with request("POST", url, hub.token, FINISH_SECONDS) as response:
            if not response.is_success:
                raise ConnectionError(response.reason_phrase)
            reply = FollowResponse(**read_json(response))
        for self._logged, _, message in reply.messages:
            print_message(message)
        self.report = parse_report(reply.report)
        return reply.is_settled
