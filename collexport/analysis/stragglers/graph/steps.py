"""Tells a rank's steps from the rhythm of its calls, since we do not see the training loop."""

from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median_low

from collexport.protocol.events import NO_BACKWARD, SECOND_NS

STEPS_IN_WINDOW = 5
MAX_KINDS = 256
# Calls that carry less of the traffic do not mark steps: the gather before each checkpoint, say.
MIN_TRAFFIC_SHARE = 0.05
# The first steps of a job are all taken for one, since they are often slow for reasons that pass.
MIN_RECURRENCES = 3
# After this long without a backward pass, or five steps, the job has gone over to other work.
TRAINING_GAP_NS = 60 * SECOND_NS
# A collective that comes only after this many messages does not come with each microbatch.
MESSAGES_IN_STEP = 8


@dataclass(eq=False, slots=True)
class _Kind:
    traffic: int = 0
    messages_before: int = 0  # the rank's, when it last came
    times_ns: deque[int] = field(default_factory=lambda: deque(maxlen=STEPS_IN_WINDOW + 1))

    @property
    def span_ns(self) -> int:
        return self.times_ns[-1] - self.times_ns[0]

    @property
    def period_ns(self) -> int:
        """The second longest gap: calls may come in bursts, but one long break is not a step."""
        gaps = sorted(later - earlier for earlier, later in pairwise(self.times_ns))
        return gaps[-2] if len(gaps) > 1 else 0


class _Flushes:
    """In a pipeline each microbatch has a backward pass. The step ends with collectives of its own."""

    def __init__(self) -> None:
        self.count = self.messages = self.overdue_ns = 0
        self._latest = _Kind()

    @property
    def period_ns(self) -> int:
        return median_low([later - earlier for earlier, later in pairwise(self._latest.times_ns)] or [0])

    def note(self, kind: _Kind, time_ns: int) -> None:
        if self.messages - max(kind.messages_before, self._latest.messages_before) >= MESSAGES_IN_STEP:
            self.count += 1
            self._latest.times_ns.append(time_ns)
            self.overdue_ns = time_ns + (STEPS_IN_WINDOW * self.period_ns or TRAINING_GAP_NS)
            self._latest.messages_before = self.messages
        kind.messages_before = self.messages


class Steps:
    """A step is a backward pass that makes calls, so an evaluation or a checkpoint has none.

    In a job without those, it is the time between two calls of the rarest kind that carries traffic.
    """

    def __init__(self) -> None:
        self.count = 0
        self._period_ns = 0
        self._flushes = _Flushes()
        self._kinds: OrderedDict[Hashable, _Kind] = OrderedDict()
        self._marker: _Kind | None = None
        self._latest_ns = 0
        self._passes = _Kind()
        self._backward = NO_BACKWARD

    @property
    def period_ns(self) -> int:
        return max(self._period_ns, self._flushes.period_ns)

    @property
    def flushes(self) -> int:
        """In a pipeline `count` may go up with each microbatch, and this with each batch. Else it is 0."""
        return self._flushes.count if self._latest_ns <= self._flushes.overdue_ns else 0

    def note(self, lane: int, nbytes: int, is_message: bool, backward: int, time_ns: int) -> None:
        key = (lane, nbytes.bit_length())  # sizes may vary a little from step to step
        kind = self._kinds.get(key) or self._kinds.setdefault(key, _Kind())
        self._kinds.move_to_end(key)
        if len(self._kinds) > MAX_KINDS:
            self._kinds.popitem(last=False)
        kind.traffic += nbytes + 1
        kind.times_ns.append(time_ns)
        self._latest_ns = time_ns
        if is_message:
            self._flushes.messages += 1
        else:
            self._flushes.note(kind, time_ns)

        if backward not in (NO_BACKWARD, self._backward):
            self._backward = backward
            self._passes.times_ns.append(time_ns)
            self.count += len(self._passes.times_ns) > MIN_RECURRENCES
        elif kind is self._marker:
            self.count += not self._is_training()
        elif self._marker is None and len(kind.times_ns) == MIN_RECURRENCES:
            self.review()

    def review(self) -> None:
        if self._is_training():
            self._period_ns = self._passes.period_ns
            return
        current = [
            kind
            for kind in self._kinds.values()
            if len(kind.times_ns) >= MIN_RECURRENCES and self._latest_ns - kind.times_ns[-1] <= kind.span_ns
        ]
        floor = MIN_TRAFFIC_SHARE * sum(kind.traffic for kind in current)
        heavy = [kind for kind in current if kind.traffic >= floor]
        if not heavy:
            return
        rarest = max(heavy, key=lambda kind: kind.period_ns)
        # Several kinds come once a step. Changing between them would count steps twice.
        if (
            self._marker is None
            or self._marker not in heavy
            or rarest.period_ns > 1.5 * self._marker.period_ns
        ):
            self._marker = rarest
        self._period_ns = self._marker.period_ns

    def _is_training(self) -> bool:
        times_ns = self._passes.times_ns
        return bool(times_ns) and self._latest_ns - times_ns[-1] < max(TRAINING_GAP_NS, self._passes.span_ns)
