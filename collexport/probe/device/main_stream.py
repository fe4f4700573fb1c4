"""Finds the stream on which the job computes, which need not be the default one, and samples its load."""

import threading
from collections import deque
from collections.abc import Callable
from time import monotonic_ns

from collexport.probe.capture.state import capture_state
from collexport.probe.device import runtime
from collexport.probe.torch_internals import after_backward_pass, backward_pass, current_stream, untraced
from collexport.protocol.events import NO_BACKWARD, SECOND_NS

# A job may warm up on one stream and train on another, so its main one is sought again this often.
REVIEW_NS = 2 * SECOND_NS
# With no backward pass to go by, the main stream changes when others make this many times its calls.
OUTNUMBERED_RATIO = 3
# How long a capture waits for a query that is under way.
QUERY_SECONDS = 1.0
MAX_BUSY_SAMPLES = 256


class MainStream:
    """The stream on which backward passes and replays begin. In a job with neither, it makes most calls."""

    def __init__(self) -> None:
        self.handle: int | None = None
        self.busy_since_ns: int | None = None  # if each query since then has found it with work
        self.was_busy = False  # at the latest query
        self.on_review: Callable[[], None] = lambda: None  # `note_call` is to see the next calls
        self._is_certain = False
        self._wants_backward = self._wants_caller = True
        self._own_calls = self._other_calls = self._reviewed_ns = 0
        self._busy_samples: deque[bool] = deque(maxlen=MAX_BUSY_SAMPLES)
        self._querying = threading.Lock()

    def note_call(self, device: int, stream: int) -> int:
        """Returns the main stream. The native kernel calls this only when it makes a plan."""
        if self._wants_backward and backward_pass() != NO_BACKWARD:
            self._wants_backward = False
            after_backward_pass(untraced(lambda: self.confirm(current_stream(device))))
        if self.handle is None or self._wants_caller:
            self._set(stream)
        return stream if self.handle is None else self.handle

    def confirm(self, stream: int) -> None:
        if capture_state.graph is None:  # a capture has a stream of its own
            self._is_certain = True
            self._set(stream)

    def review(self, own_calls: int, other_calls: int) -> None:
        """Takes the numbers of synchronous calls that have begun on the main stream, and on others."""
        self._own_calls += own_calls
        self._other_calls += other_calls
        if (now_ns := monotonic_ns()) - self._reviewed_ns > REVIEW_NS:
            is_outnumbered = self._other_calls > OUTNUMBERED_RATIO * self._own_calls
            self._wants_backward, self._wants_caller = True, is_outnumbered and not self._is_certain
            self._own_calls, self._other_calls, self._reviewed_ns = 0, 0, now_ns
            self.on_review()

    def query(self) -> None:
        """Notes whether the stream has work. Call it only on a thread of ours. Raises DeviceError."""
        with self._querying:
            stream = self.handle
            if stream is None or capture_state.graph is not None or runtime.is_capturing(stream):
                return
            self.was_busy = is_busy = runtime.is_busy(stream)
        self._busy_samples.append(is_busy)
        self.busy_since_ns = (self.busy_since_ns or monotonic_ns()) if is_busy else None

    def take_busy_share(self) -> float:
        """Returns the share of the queries since the last call that found work, or else the latest answer."""
        samples = [self._busy_samples.popleft() for _ in range(len(self._busy_samples))]
        return round(sum(samples) / len(samples), 2) if samples else float(self.busy_since_ns is not None)

    def wait_for_query(self) -> None:
        """A query that meets the beginning of a capture would ruin it."""
        if self._querying.acquire(timeout=QUERY_SECONDS):
            self._querying.release()

    def _set(self, stream: int) -> None:
        before, self.handle, self._wants_caller = self.handle, stream, False
        if stream != before:
            capture_state.on_change()


main_stream = MainStream()
