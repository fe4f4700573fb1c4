"""Compares pipeline stages by their busy time, since their calls differ."""

from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from collexport.analysis.stragglers.graph.pipelines import Stage
from collexport.analysis.stragglers.graph.segment import Segment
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
    """How to change a stage's stretches. The longest are cut first, so a rare stall is cut and not all."""

    level_cap_ns: float
    cured_cap_ns: float
    growth: float  # of a less busy stage, which takes on what is cut from others


class _Pipeline:
    """One replica stands for all, with the lengths that are typical of each stage."""

    def __init__(self, size: int) -> None:
        self._busy_ns = [0] * size
        self._total_ns = 0
        self._ended_ns: dict[int, int] = {}
        self._points: dict[int, Hashable] = {}  # where in its program each stage is
        self._typical_ns: dict[Hashable, int] = {}  # of the latest work between two such points
        self._entries: deque[_Entry] = deque(maxlen=MAX_ENTRIES)

    def add(self, stage: int, stretch: Segment, lacks_peers: bool) -> None:
        """A stretch that is in doubt counts for no more than the same work last took.

        Leaving it out would make the stage look light, and without peers the rank's own excess would
        pass for the stage's.
        """
        call, busy_ns = stretch.call, stretch.typical_ns
        point = (call.lane, call.start.nbytes.bit_length(), stretch.is_wait)
        work, self._points[stage] = (stage, self._points.get(stage), point), point
        if stretch.comparable and not lacks_peers:
            self._typical_ns[work] = busy_ns
        elif work in self._typical_ns:
            busy_ns = min(busy_ns, self._typical_ns[work])
        elif stretch.comparable:
            self._entries.clear()
        else:
            return
        if len(self._typical_ns) > MAX_ENTRIES:
            self._typical_ns.clear()
        self._busy_ns[stage] += busy_ns
        self._total_ns += busy_ns
        waited_ns = stretch.begin_ns - self._ended_ns.get(stage, stretch.begin_ns)
        self._ended_ns[stage] = stretch.end_ns
        balance_ns = self._busy_ns[stage] - self._total_ns / len(self._busy_ns)
        self._entries.append(_Entry(stretch.end_ns, stage, busy_ns, waited_ns, balance_ns))

    def targets(self, least_period_ns: int) -> list[_Target] | None:
        """None until all stages have been seen for long enough."""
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
        for entries, cut_ns, cure_ns, room_ns in zip(recent, cuts, over_others, rooms, strict=True):
            lengths = sorted((entry.busy_ns for entry in entries), reverse=True)
            added_ns = sum(cuts) * room_ns / max(1, sum(rooms))
            targets.append(
                _Target(_cap(lengths, cut_ns), _cap(lengths, cure_ns), added_ns / max(1, sum(lengths)))
            )
        return targets


class Stages:
    def __init__(self) -> None:
        self.compared_ns = 0  # for how much of the job's time so far
        self._pipelines: dict[tuple[int, ...], _Pipeline] = {}
        self._targets: dict[int, list[_Target] | None] = {}  # by the number of stages
        self._held: dict[int, list[_Target] | None] = {}

    def break_off(self) -> None:
        """What was found before holds until the stages can be compared again."""
        self._pipelines, self._held = {}, self._targets

    def compare(self, stretches: Sequence[Segment], stages: Mapping[int, Stage], step_ns: int) -> None:
        """Add each stage's excess to its stretches, which come in the order of their ends."""
        staged = [(stages[s.rank], s) for s in stretches if s.rank in stages]
        if not any(stretch.comparable for _, stretch in staged):
            return
        delegates: dict[Stage, int] = {}
        for rank, stage in stages.items():
            delegates.setdefault(stage, rank)
        chains = defaultdict[int, tuple[int, ...]](tuple)
        for stage, rank in delegates.items():
            chains[stage.of] += (rank,)
        self._pipelines = {c: self._pipelines.get(c) or _Pipeline(size) for size, c in chains.items()}

        replicated = {stage for rank, stage in stages.items() if rank != delegates[stage]}
        for stage, stretch in staged:
            if delegates[stage] == stretch.rank:
                lacks_peers = stage in replicated and not stretch.judged
                self._pipelines[chains[stage.of]].add(stage.number, stretch, lacks_peers)
        span_ns = stretches[-1].end_ns - stretches[0].end_ns
        period_ns = max(step_ns, span_ns)
        targets = {size: self._pipelines[chain].targets(period_ns) for size, chain in chains.items()}
        self._held = {size: held for size, held in self._held.items() if not targets.get(size)}
        self._targets = targets = targets | self._held
        if all(targets.values()):
            self.compared_ns += span_ns
        for stage, stretch in staged:
            is_known = stretch.judged if stage in replicated else stretch.comparable
            if is_known and (of_all := targets[stage.of]):
                target, typical_ns = of_all[stage.number], stretch.typical_ns
                stretch.judged = True
                stretch.stage_excess_ns = int(max(0, typical_ns - target.level_cap_ns))
                stretch.balancing_ns = int(target.growth * typical_ns) - stretch.stage_excess_ns
                stretch.cured_ns = max(0, stretch.cured_ns - int(max(0, typical_ns - target.cured_cap_ns)))


def _peak(entries: list[_Entry]) -> float:
    return max(entry.balance_ns for entry in entries)


def _cap(longest_first: list[int], excess_ns: float) -> float:
    """The length to which the longest must be cut to save `excess_ns`."""
    if excess_ns <= 0:
        return float("inf")
    total_ns = 0
    for count, length_ns in enumerate(longest_first, 1):
        total_ns += length_ns
        cap_ns = (total_ns - excess_ns) / count
        if count == len(longest_first) or cap_ns >= longest_first[count]:
            break
    return max(0.0, cap_ns)
