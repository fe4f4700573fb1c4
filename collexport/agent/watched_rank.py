"""Holds what the agent knows of one rank, and decides what to tell the hub about it."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import replace

from collexport.agent.gpu_monitor import GpuMonitor
from collexport.agent.parts import Part
from collexport.agent.process_counters import ProcessCounters
from collexport.agent.rank_process import RankProcess
from collexport.agent.thread_dumps import ThreadDumper
from collexport.agent.uplink import Result
from collexport.protocol import wire
from collexport.protocol.events import SECOND_NS, Device
from collexport.protocol.local import Hello, HubError

# The agent speaks for a rank whose batch is overdue by this much. The hub calls it silent a little later.
OVERDUE_NS = SECOND_NS
READING_NS = 2 * SECOND_NS
# The agent tries for this long to report an exit.
EXIT_RETRY_NS = 10 * SECOND_NS
_UUID = Device._fields.index("uuid")


class WatchedRank:
    def __init__(
        self, hello: Hello, fds: Mapping[str, int], gpus: GpuMonitor, wake: Callable[[], None], now_ns: int
    ) -> None:
        self.process = RankProcess(hello, fds, self._note_news)
        self.is_connected = True
        self.has_news = False  # of its end or of SIGTERM
        self.pending: tuple[Part, asyncio.Future[Result]] | None = None
        self.farewell: str | None = None  # the outcome that it has sent
        self._position = hello.position
        self._heard_ns = now_ns
        self._observed_ns = self._read_ns = 0
        self._gpus = gpus
        self._gpu: str | None = None
        self._host = ProcessCounters(self.process.source.pid)
        self._dumper = ThreadDumper(self.process.source.pid, wake)
        self._wake = wake

    def is_done(self, now_ns: int) -> bool:
        if (gone_ns := self.process.gone_ns) is not None:
            return not self.has_news or now_ns - gone_ns > EXIT_RETRY_NS
        return not self.is_connected and (self.process.is_released or self.farewell == "disabled")

    def close(self) -> None:
        self.process.close()
        if self.pending:
            self.take_result(self.pending[0], HubError("the agent has let go of this rank"), 0)

    def is_awaited(self, now_ns: int, interval_ns: int) -> bool:
        """Returns whether its next batch is about to come."""
        is_idle = self.is_connected and self.pending is None and self.process.gone_ns is None
        return is_idle and now_ns - self._heard_ns < interval_ns + OVERDUE_NS

    def submit(self, part: Part, now_ns: int) -> "asyncio.Future[Result]":
        self.farewell = part.batch["farewell"] and part.batch["farewell"][0]
        if (device := part.batch["device"]) and device[_UUID]:
            self._gpu = device[_UUID]
        part.batch.update(self._readings(now_ns))
        self.pending = part, asyncio.get_running_loop().create_future()
        return self.pending[1]

    def observation(self, now_ns: int, interval_ns: int, is_job_ending: bool) -> Part | None:
        """Returns what can be seen of a rank that may say no more. It follows the batch that is pending."""
        process = self.process
        process.check()
        is_present = self.is_connected and not self.farewell and self.pending is None
        is_wanted = is_present and (is_job_ending or not self.is_awaited(now_ns, interval_ns))
        if not (self.has_news or (is_wanted and now_ns - self._observed_ns >= interval_ns // 2)):
            return None
        self._observed_ns, self.has_news = now_ns, False
        unsent = process.unsent(self.pending[0].end_position if self.pending else self._position, now_ns)
        seen = process.gone_ns, process.exit_code, process.got_sigterm, process.has_computed(now_ns)
        unsent = replace(unsent, thread_dump=self._dumper.latest)
        part = Part.of(wire.encode_batch(unsent, logged="", observation=wire.Observation(*seen)))
        part.batch.update(self._readings(now_ns))
        return part

    def take_result(self, part: Part, result: Result, now_ns: int) -> None:
        if isinstance(result, HubError):
            self.has_news |= part.is_observation and self.process.gone_ns is not None
        elif result.wants_thread_dump and self.process.gone_ns is None:
            self._dumper.begin(now_ns)
        if self.pending and part is self.pending[0]:
            self._position = self._position if isinstance(result, HubError) else part.end_position
            self.pending[1].set_result(result)
            self.pending, self._heard_ns = None, now_ns

    def _readings(self, now_ns: int) -> dict[str, object]:
        is_gone = self.process.gone_ns is not None
        if now_ns - self._read_ns < READING_NS and not (is_gone or self._dumper.is_unsent):
            return {}
        self._read_ns, dump = now_ns, self._dumper.take_unsent()
        gpu = self._gpu and self._gpus.reading(self._gpu, self.process.source.pid)
        readings: dict[str, object] = {
            "host_reading": self._host.read(self.process.exit_code, is_gone),
            "gpu_reading": gpu,
        }
        return readings | ({"thread_dump": dump} if dump else {})

    def _note_news(self) -> None:
        self.has_news = True
        self._wake()
