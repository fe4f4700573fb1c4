"""Compares pipeline stages by their busy time, since their calls differ."""

from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from collexport.analysis.stragglers.graph.pipelines import Stage
from collexport.analysis.stragglers.graph.segment import Segment, StageBalance
from collexport.protocol.events import SECOND_NS

# Stages are compared over a period that holds a step. Where we cannot tell the steps, one is taken
# to be no longer than this many bubbles; if it is, the bubbles are too small to mislead us.
MIN_PERIOD_NS = 3 * SECOND_NS
BUBBLES_IN_PERIOD = 5
MAX_ENTRIES = 100_000


class _Entry(NamedTuple):
    end_ns: int
    stage: int
    busy_ns: int
    waited_ns: int
    balance_ns: float  # by how much the stage has been busier than the mean so far


class _Target(NamedTuple):
    """Describes how to balance a stage. Its longest segments are cut first, as they may be rare stalls."""

    balanced_cap_ns: float  # the longest segment if the stage were no busier than the mean
    fixed_cap_ns: float  # the longest segment if it were no busier than the median of the others
    growth: float  # the share by which a less busy stage grows when it takes on what is cut from others


class _Pipeline:
    """Holds the busy times of one pipeline's stages. One replica, with typical lengths, represents all."""

    def __init__(self, size: int) -> None:
        self._busy_ns = [0] * size
        self._total_ns = 0
        self._ended_ns: dict[int, int] = {}
        self._points: dict[int, Hashable] = {}  # where in its program each stage is
        self._typical_ns: dict[Hashable, int] = {}  # the latest length of the work between two points
        self._entries: deque[_Entry] = deque(maxlen=MAX_ENTRIES)

    def add(self, stage: int, segment: Segment, lacks_peers: bool) -> None:
        """Counts a segment as busy time. If its length is uncertain, at most the same work's last one counts.

        Leaving it out would make the stage look light, and without peers the rank's own excess would
        pass for the stage's.
        """
        call, busy_ns = segment.call, segment.baseline.typical_ns
        point = (call.kind_id, call.start.nbytes.bit_length(), segment.ends_in_wait)
        work, self._points[stage] = (stage, self._points.get(stage), point), point
        if segment.comparable and not lacks_peers:
            self._typical_ns[work] = busy_ns
        elif work in self._typical_ns:
            busy_ns = min(busy_ns, self._typical_ns[work])
        elif segment.comparable:
            self._entries.clear()
        else:
            return
        if len(self._typical_ns) > MAX_ENTRIES:
            self._typical_ns.clear()
        self._busy_ns[stage] += busy_ns
        self._total_ns += busy_ns
        waited_ns = segment.begin_ns - self._ended_ns.get(stage, segment.begin_ns)
        self._ended_ns[stage] = segment.end_ns
        balance_ns = self._busy_ns[stage] - self._total_ns / len(self._busy_ns)
        self._entries.append(_Entry(segment.end_ns, stage, busy_ns, waited_ns, balance_ns))

    def targets(self, least_period_ns: int) -> list[_Target] | None:
        """Returns each stage's target, or None until all stages have been seen for long enough."""
        stages: list[list[_Entry]] = [[] for _ in self._busy_ns]
        for entry in self._entries:
            stages[entry.stage].append(entry)
        if not all(stages):
            return None
        bubble_ns = min(max(entry.waited_ns for entry in entries) for entries in stages)
        period_ns = max(MIN_PERIOD_NS, least_period_ns, BUBBLES_IN_PERIOD * bubble_ns)
        middle_ns = self._entries[-1].end_ns - period_ns
        while self._entries[0].end_ns < middle_ns - 2 * period_ns:
            self._entries.popleft()

        # Within a step a stage's balance swings, as the pipeline fills and drains. From peak to peak
        # that cancels, wherever in the step a period begins.
        recent = [[e for e in entries if e.end_ns > middle_ns] for entries in stages]
        earlier = [[e for e in entries if 0 <= middle_ns - e.end_ns < period_ns] for entries in stages]
        if not (all(recent) and all(earlier)) or middle_ns - self._entries[0].end_ns < period_ns // 2:
            return None
        over_mean = [_peak(now) - _peak(then) for now, then in zip(recent, earlier, strict=True)]

        over_others = [own - median(over_mean[:i] + over_mean[i + 1 :]) for i, own in enumerate(over_mean)]
        cuts = [max(0.0, min(pair)) for pair in zip(over_mean, over_others, strict=True)]
        rooms = [max(0.0, -own) for own in over_mean]
        targets = []
        for entries, cut_ns, fix_ns, room_ns in zip(recent, cuts, over_others, rooms, strict=True):
            lengths = sorted((entry.busy_ns for entry in entries), reverse=True)
            added_ns = sum(cuts) * room_ns / max(1, sum(rooms))
            growth = added_ns / max(1, sum(lengths))
            targets.append(_Target(_cap(lengths, cut_ns), _cap(lengths, fix_ns), growth))
        return targets


class StageComparison:
    def __init__(self) -> None:
        self.compared_ns = 0  # how much of the job's time has been compared so far
        self._pipelines: dict[tuple[int, ...], _Pipeline] = {}
        self._targets: dict[int, list[_Target] | None] = {}  # by the number of stages
        self._before_gap: dict[int, list[_Target] | None] = {}

    def interrupt(self) -> None:
        """Starts afresh after a gap. The previous targets hold until the stages can be compared again."""
        self._pipelines, self._before_gap = {}, self._targets

    def compare(self, segments: Sequence[Segment], stages: Mapping[int, Stage], step_ns: int) -> None:
        """Gives the segments their `StageBalance`. They must come in the order of their ends."""
        staged = [(stages[s.rank], s) for s in segments if s.rank in stages]
        if not any(segment.comparable for _, segment in staged):
            return
        representatives: dict[Stage, int] = {}
        for rank, stage in stages.items():
            representatives.setdefault(stage, rank)
        chains = defaultdict[int, tuple[int, ...]](tuple)
        for stage, rank in representatives.items():
            chains[stage.total] += (rank,)
        self._pipelines = {c: self._pipelines.get(c) or _Pipeline(size) for size, c in chains.items()}

        replicated = {stage for rank, stage in stages.items() if rank != representatives[stage]}
        for stage, segment in staged:
            if representatives[stage] == segment.rank:
                lacks_peers = stage in replicated and not segment.is_compared
                self._pipelines[chains[stage.total]].add(stage.number, segment, lacks_peers)
        span_ns = segments[-1].end_ns - segments[0].end_ns
        period_ns = max(step_ns, span_ns)
        targets = {size: self._pipelines[chain].targets(period_ns) for size, chain in chains.items()}
        self._before_gap = {size: old for size, old in self._before_gap.items() if not targets.get(size)}
        self._targets = targets = targets | self._before_gap
        if all(targets.values()):
            self.compared_ns += span_ns
        for stage, segment in staged:
            is_known = segment.is_compared if stage in replicated else segment.comparable
            if is_known and (of_all := targets[stage.total]):
                target, typical_ns = of_all[stage.number], segment.baseline.typical_ns
                excess_ns = int(max(0, typical_ns - target.balanced_cap_ns))
                fixed_ns = max(0, segment.fixed_ns - int(max(0, typical_ns - target.fixed_cap_ns)))
                segment.balance = StageBalance(
                    excess_ns, int(target.growth * typical_ns) - excess_ns, fixed_ns
                )


def _peak(entries: list[_Entry]) -> float:
    return max(entry.balance_ns for entry in entries)


def _cap(longest_first: list[int], excess_ns: float) -> float:
    """Returns the length to which the longest segments must be cut to save `excess_ns`."""
    if excess_ns <= 0:
        return float("inf")
    total_ns = 0
    for count, length_ns in enumerate(longest_first, 1):
        total_ns += length_ns
        cap_ns = (total_ns - excess_ns) / count
        if count == len(longest_first) or cap_ns >= longest_first[count]:
            break
    return max(0.0, cap_ns)
