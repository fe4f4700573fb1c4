"""Charges the ranks on the critical path. Somebody is always on it, so only excess over peers counts."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

from collexport.analysis.stragglers.attribution.baseline import Cohort, Peers, median_without
from collexport.analysis.stragglers.attribution.profile import MIN_COVERAGE, Profile
from collexport.analysis.stragglers.graph.pipelines import Stage
from collexport.analysis.stragglers.graph.segment import Link, Segment
from collexport.protocol.events import Pause

# A pause counts only if it is this many times the peers': ranks that collect together never take
# quite equally long, and that is no reason to change anything.
TOGETHER_RATIO = 2
# Peers share a charge if they are as slow to within this share of it, or within a few times the
# scatter among the fast ones. Which of them was last is then chance, and curing one would gain nothing.
TIE_SHARE = 0.1
TIE_SCATTERS = 3


Culprit = tuple[int, ...]  # one rank, or all of a pipeline stage


@dataclass(slots=True)
class AttributedDelay:
    culprit: Culprit
    stretch: Segment
    gc_ns: int = 0
    other_ns: int = 0
    of_stage: bool = False
    sole_ns: int = 0  # the part for which all others had to wait, and not just most
    tied_with: int | None = None  # the lowest of the ranks that share it
    runner_up: int | None = None  # a peer that was nearly as late
    pauses: Sequence[Pause] = ()
    witness: int | None = None  # a rank whose samples would show what is usual
    profiles: tuple[Profile, Profile] | None = None  # the rank's and the usual one; they differ by `other_ns`


class DelayAttribution:
    """Of one settled part of the job, whose stretches have been compared."""

    def __init__(self, stretches: Sequence[Segment], peers: Peers, stages: Mapping[Stage, Culprit]) -> None:
        self.judged_ns = self.unjudged_ns = 0
        self.missed_ns = 0  # of the job's time, in which the ranks could not be set against each other
        self.seen: list[Segment] = []  # the path as far as we could follow it
        self._stretches = stretches
        self._peers = peers
        self._stages = stages
        self._timelines = peers.timelines
        self._mixes: dict[int, Profile | None] = {}

    def charges(self, path: Sequence[Segment]) -> Iterator[AttributedDelay]:
        """`path` runs back in time, and so do the charges."""
        on_path = True
        # A rank cannot have cost more than it was behind the early ones, so a delay that it made up
        # for is not charged.
        lateness_ns = float("inf")
        for stretch, before in zip_longest(path, path[1:]):
            if not on_path or (stretch.comparable and not stretch.judged):
                self.missed_ns += stretch.end_ns - (before.end_ns if before else stretch.begin_ns)
            if on_path and (stretch.judged or len(self._timelines) == 1):
                self.judged_ns += stretch.length_ns
            else:
                self.unjudged_ns += stretch.length_ns
            if on_path:
                self.seen.append(stretch)
                cohort = self._peers.cohort(stretch)
                if cohort is not None:
                    doubt_ns = stretch.call.uncertainty_ns + max(
                        m.call.uncertainty_ns for m in cohort.members
                    )
                    late_ns = stretch.end_ns - cohort.ends[len(cohort.ends) // 8]
                    # Peers in one pipeline stage may all have paused, and be late together.
                    late_ns += median_without(cohort.pauses, stretch.paused_ns) - stretch.usual_paused_ns
                    # Taking the doubt off would make equal delays look unequal while a clock settles.
                    lateness_ns = min(lateness_ns, late_ns if late_ns >= doubt_ns else 0)
                own_ns = int(max(0, min(stretch.excess_ns, lateness_ns)))
                lateness_ns -= own_ns
                if own_ns:
                    yield from self._own(stretch, cohort, own_ns)
                if stretch.stage_excess_ns:
                    yield self._of_stage(stretch, cohort)
            if stretch.link is not Link.OWN:
                on_path, lateness_ns = stretch.link is Link.RELEASED, float("inf")

    def _own(self, stretch: Segment, cohort: Cohort | None, total_ns: int) -> Iterator[AttributedDelay]:
        members = cohort.members if cohort else []
        tied = _tied(stretch, cohort)
        others = [member for member in members if member not in tied]
        runner_up = max(others, key=lambda other: other.end_ns, default=None)
        lead_ns = stretch.end_ns - (runner_up.end_ns if runner_up else stretch.begin_ns)
        usual_ns = stretch.length_ns - stretch.excess_ns
        witnesses = sorted(
            (other for other in others if other.length_ns <= usual_ns + stretch.excess_ns // 4),
            key=lambda other: (not self._timelines[other.rank].samples.are_dense, other.rank),
        )
        # What the device took more than its peers for work that was queued, no pause can explain.
        device_ns = (stretch.queued_ns or 0) - max((peer.queued_ns or 0 for peer in witnesses), default=0)
        host_ns = stretch.excess_ns - max(0, device_ns) if witnesses else stretch.excess_ns
        gc_ns = max(0, min(total_ns, host_ns, stretch.paused_ns - stretch.usual_paused_ns))
        other_ns = total_ns - gc_ns
        if stretch.paused_ns < TOGETHER_RATIO * stretch.usual_paused_ns:
            gc_ns = 0
        witness = witnesses[0] if witnesses else None
        usual = self._profile(witness) if witness and other_ns else None
        lowest = min(member.rank for member in tied) if len(tied) > 1 else None

        for member in tied:
            charge = AttributedDelay(
                (member.rank,), member, gc_ns // len(tied), other_ns // len(tied), tied_with=lowest
            )
            charge.sole_ns = max(0, min(gc_ns + other_ns, lead_ns)) // len(tied)
            charge.witness = None if witness is None else witness.rank
            charge.runner_up = runner_up.rank if runner_up and 2 * lead_ns < total_ns else None
            if gc_ns:
                charge.pauses = self._timelines[member.rank].pauses.overlapping(*member.on_host)
            self._describe(charge, member, usual, usual_ns - stretch.usual_paused_ns)
            yield charge

    def _of_stage(self, stretch: Segment, cohort: Cohort | None) -> AttributedDelay:
        stage, excess_ns = self._timelines[stretch.rank].stage, stretch.stage_excess_ns
        culprit = self._stages[stage] if stage is not None else (stretch.rank,)
        witness = next((rank for rank in self._of_fast_stages if self._timelines[rank].stage != stage), None)
        charge = AttributedDelay(
            culprit, stretch, other_ns=excess_ns, of_stage=True, sole_ns=excess_ns, witness=witness
        )
        if witness is not None:
            # Only the stage's first ranks are sampled.
            sampled = min(cohort.members if cohort else [stretch], key=lambda member: member.rank)
            sampled = sampled if sampled.rank in culprit else stretch
            self._describe(charge, sampled, self._mix(witness), stretch.cured_ns - stretch.usual_paused_ns)
        return charge

    def _describe(
        self, charge: AttributedDelay, sampled: Segment, usual: Profile | None, usual_ns: int
    ) -> None:
        own = self._profile(sampled) if usual is not None and charge.other_ns else None
        if own is not None and usual is not None and own.total_ns > usual_ns:
            weight = min(1.0, charge.other_ns / (own.total_ns - usual_ns))
            charge.profiles = Profile(), Profile()
            charge.profiles[0].add(own, weight)
            charge.profiles[1].add(usual, weight * max(0, usual_ns) / max(1, usual.total_ns))

    def _profile(self, stretch: Segment) -> Profile | None:
        profile = self._timelines[stretch.rank].samples.profile(*stretch.on_host)
        if not stretch.queued_ns:
            return profile
        if profile is None and stretch.queued_ns < MIN_COVERAGE * (stretch.length_ns - stretch.paused_ns):
            return None
        profile = profile or Profile()
        profile.states["device"] += stretch.queued_ns
        return profile

    def _mix(self, rank: int) -> Profile | None:
        """All of a rank's work here, since no stretch of another stage is the counterpart of this one."""
        if rank not in self._mixes:
            mix = Profile()
            for stretch in self._stretches:
                if stretch.rank == rank and (profile := self._profile(stretch)):
                    mix.add(profile)
            self._mixes[rank] = mix if mix.total_ns else None
        return self._mixes[rank]

    @cached_property
    def _of_fast_stages(self) -> list[int]:
        """The ranks of pipelines, the best witness first."""
        excess_ns, busy_ns = defaultdict[int, int](int), defaultdict[int, int](int)
        for stretch in self._stretches:
            excess_ns[stretch.rank] += stretch.stage_excess_ns
            busy_ns[stretch.rank] += stretch.length_ns
        return sorted(
            (rank for rank, line in self._timelines.items() if line.stage is not None),
            key=lambda rank: (
                excess_ns[rank] > TIE_SHARE * busy_ns[rank],
                not self._timelines[rank].samples.are_dense,
                rank,
            ),
        )


def _tied(stretch: Segment, cohort: Cohort | None) -> set[Segment]:
    """The stretch, and its peers that were about as slow in the same way."""
    if cohort is None:
        return {stretch}
    excess_ns, lengths = stretch.excess_ns, cohort.lengths
    noise_ns = TIE_SCATTERS * (lengths[(len(lengths) - 1) // 2] - lengths[len(lengths) // 8])
    if excess_ns < noise_ns:
        return {stretch}

    def has_paused(member: Segment) -> bool:
        return 2 * (member.paused_ns - stretch.usual_paused_ns) > excess_ns

    margin_ns = min(max(TIE_SHARE * excess_ns, noise_ns), excess_ns / 3)
    return {
        member
        for member in cohort.members
        if abs(member.length_ns - stretch.length_ns) <= margin_ns
        and has_paused(member) == has_paused(stretch)
    }
