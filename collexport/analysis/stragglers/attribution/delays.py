"""Attributes delays to the ranks on the critical path. Some rank is always on it, so only excess counts."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

from collexport.analysis.stragglers.attribution.baseline import PeerComparison, PeerSet
from collexport.analysis.stragglers.graph.pipelines import Stage
from collexport.analysis.stragglers.graph.segment import Blocker, Segment
from collexport.analysis.stragglers.graph.thread_samples import Profile
from collexport.protocol.events import Pause

# A pause counts only if it is this many times the peers': ranks that collect together never take
# quite equally long, and that is no reason to change anything.
MIN_PAUSE_RATIO = 2
# Peers share a delay if they are as slow to within this share of it, or within a few times the
# scatter among the fast ones. Which of them was last is then chance, and fixing one would gain nothing.
TIE_SHARE = 0.1
TIE_SCATTERS = 3

DelayOrigin = tuple[int, ...]  # where a delay comes from: one rank, or all ranks of a pipeline stage


@dataclass(slots=True)
class AttributedDelay:
    """Describes the time by which one segment on the critical path held the job up."""

    origin: DelayOrigin
    segment: Segment
    gc_ns: int = 0
    other_ns: int = 0
    of_stage: bool = False
    sole_ns: int = 0  # the part for which all others had to wait, and not just most
    tied_with: int | None = None  # the lowest of the ranks that share it
    runner_up: int | None = None  # a peer that was nearly as late
    pauses: Sequence[Pause] = ()
    baseline_rank: int | None = None  # a fast rank, whose samples would show what is usual
    profiles: tuple[Profile, Profile] | None = None  # the rank's and the usual one; they differ by `other_ns`


class DelayAttribution:
    """Finds the delays in one finalized part of the job, whose segments have been compared."""

    def __init__(
        self, segments: Sequence[Segment], peers: PeerComparison, stages: Mapping[Stage, DelayOrigin]
    ) -> None:
        self.compared_ns = self.uncompared_ns = 0
        self.missed_ns = 0  # the job's time in which the ranks could not be compared
        self.unseen_ns = 0  # the job's time in waits for ranks whose events were not fetched
        self.traced: list[Segment] = []  # the path as far as we could follow it
        self._segments = segments
        self._peers = peers
        self._stages = stages
        self._timelines = peers.timelines
        self._rank_profiles: dict[int, Profile | None] = {}

    def delays(self, path: Sequence[Segment]) -> Iterator[AttributedDelay]:
        """Yields the delays, the latest first. Nothing is attributed behind a wait for an unknown rank."""
        on_path = True
        # A rank cannot cost more than it was behind the early ones, so time that it made up does not count.
        lateness_ns = float("inf")
        unseen_ns = 0  # nor does the time for which the job would have waited for such a rank anyway
        for segment, before in zip_longest(path, path[1:]):
            if not on_path or (segment.comparable and not segment.is_compared):
                self.missed_ns += segment.end_ns - (before.end_ns if before else segment.begin_ns)
            if on_path and (segment.is_compared or len(self._timelines) == 1):
                self.compared_ns += segment.length_ns
            else:
                self.uncompared_ns += segment.length_ns
            if on_path:
                self.traced.append(segment)
                if (peer_set := self._peers.peer_set(segment)) is not None:
                    lateness_ns = min(lateness_ns, _lateness_ns(segment, peer_set))
                own_ns = int(max(0, min(segment.baseline.excess_ns, lateness_ns) - unseen_ns))
                lateness_ns -= own_ns
                if own_ns:
                    yield from self._own_delays(segment, peer_set, own_ns)
                if segment.balance.excess_ns:
                    yield self._stage_delay(segment, peer_set)
                # If its peers had to wait, the rank is level with them without having made up any time.
                if peer_set and any(peer.wait.blocker is not Blocker.NONE for peer in peer_set.members):
                    lateness_ns = float("inf")
                self.unseen_ns += segment.wait.unseen_ns
            if segment.wait.blocker is not Blocker.NONE or segment.wait.unseen_ns:
                unseen_ns = segment.wait.unseen_ns
            if segment.wait.blocker is not Blocker.NONE:
                on_path, lateness_ns = segment.wait.blocker is Blocker.LAST_ARRIVAL, float("inf")

    def _own_delays(
        self, segment: Segment, peers: PeerSet | None, total_ns: int
    ) -> Iterator[AttributedDelay]:
        """Splits a delay into GC and the rest, and shares it among the peers that were equally slow."""
        tied, baseline = _tied(segment, peers), segment.baseline
        others = [member for member in (peers.members if peers else ()) if member not in tied]
        runner_up = max(others, key=lambda other: other.end_ns, default=None)
        lead_ns = segment.end_ns - (runner_up.end_ns if runner_up else segment.begin_ns)
        usual_ns = segment.length_ns - baseline.excess_ns
        fast = [other for other in others if other.length_ns <= usual_ns + baseline.excess_ns // 4]
        fast.sort(key=lambda other: (not self._timelines[other.rank].samples.are_dense, other.rank))
        # No pause can explain that the device took longer than its peers over work that was already queued.
        device_ns = (segment.queued_ns or 0) - max((peer.queued_ns or 0 for peer in fast), default=0)
        host_ns = baseline.excess_ns - max(0, device_ns) if fast else baseline.excess_ns
        gc_ns = max(0, min(total_ns, host_ns, segment.paused_ns - baseline.usual_paused_ns))
        other_ns = total_ns - gc_ns
        if segment.paused_ns < MIN_PAUSE_RATIO * baseline.usual_paused_ns:
            gc_ns = 0
        usual = self._profile(fast[0]) if fast and other_ns else None
        lowest = min(member.rank for member in tied) if len(tied) > 1 else None

        for member in tied:
            delay = AttributedDelay((member.rank,), member, gc_ns // len(tied), other_ns // len(tied))
            delay.sole_ns = max(0, min(gc_ns + other_ns, lead_ns)) // len(tied)
            delay.tied_with, delay.baseline_rank = lowest, fast[0].rank if fast else None
            delay.runner_up = runner_up.rank if runner_up and 2 * lead_ns < total_ns else None
            if gc_ns:
                delay.pauses = self._timelines[member.rank].pauses.overlapping(*member.on_host)
            self._add_profiles(delay, member, usual, usual_ns - baseline.usual_paused_ns)
            yield delay

    def _stage_delay(self, segment: Segment, peer_set: PeerSet | None) -> AttributedDelay:
        stage, excess_ns = self._timelines[segment.rank].stage, segment.balance.excess_ns
        origin = self._stages[stage] if stage is not None else (segment.rank,)
        delay = AttributedDelay(origin, segment, other_ns=excess_ns, of_stage=True, sole_ns=excess_ns)
        delay.baseline_rank = next(
            (r for r in self._baseline_ranks if self._timelines[r].stage != stage), None
        )
        if delay.baseline_rank is not None:
            # Only the stage's first ranks are sampled.
            sampled = min(peer_set.members if peer_set else [segment], key=lambda member: member.rank)
            sampled = sampled if sampled.rank in origin else segment
            usual_ns = segment.fixed_ns - segment.baseline.usual_paused_ns
            self._add_profiles(delay, sampled, self._rank_profile(delay.baseline_rank), usual_ns)
        return delay

    def _add_profiles(
        self, delay: AttributedDelay, sampled: Segment, usual: Profile | None, usual_ns: int
    ) -> None:
        own = self._profile(sampled) if usual is not None and delay.other_ns else None
        if own is not None and usual is not None and own.total_ns > usual_ns:
            weight = min(1.0, delay.other_ns / (own.total_ns - usual_ns))
            delay.profiles = Profile(), Profile()
            delay.profiles[0].add(own, weight)
            delay.profiles[1].add(usual, weight * max(0, usual_ns) / max(1, usual.total_ns))

    def _profile(self, segment: Segment) -> Profile | None:
        return self._timelines[segment.rank].profile(segment)

    def _rank_profile(self, rank: int) -> Profile | None:
        """Returns the profile of all the rank's work, since stages have no segments in common."""
        if rank not in self._rank_profiles:
            total = Profile()
            for segment in self._segments:
                if segment.rank == rank and (profile := self._profile(segment)):
                    total.add(profile)
            self._rank_profiles[rank] = total if total.total_ns else None
        return self._rank_profiles[rank]

    @cached_property
    def _baseline_ranks(self) -> list[int]:
        """Returns the ranks of pipelines, with those first that are fast and densely sampled."""
        excess_ns, busy_ns = defaultdict[int, int](int), defaultdict[int, int](int)
        for segment in self._segments:
            excess_ns[segment.rank] += segment.balance.excess_ns
            busy_ns[segment.rank] += segment.length_ns
        return sorted(
            (rank for rank, timeline in self._timelines.items() if timeline.stage is not None),
            key=lambda rank: (
                excess_ns[rank] > TIE_SHARE * busy_ns[rank],
                not self._timelines[rank].samples.are_dense,
                rank,
            ),
        )


def _lateness_ns(segment: Segment, peers: PeerSet) -> int:
    """Returns how far it ended behind its early peers, or 0 if that is within the clocks' uncertainty."""
    uncertainty_ns = segment.call.uncertainty_ns + max(peer.call.uncertainty_ns for peer in peers.members)
    late_ns = segment.end_ns - peers.ends[len(peers.ends) // 8]
    # Peers in one pipeline stage may all have paused, and be late together.
    late_ns += peers.median_of_others(peers.pauses, segment.paused_ns) - segment.baseline.usual_paused_ns
    # Subtracting the uncertainty would make equal delays look unequal while a clock's offset converges.
    return late_ns if late_ns >= uncertainty_ns else 0


def _tied(segment: Segment, peer_set: PeerSet | None) -> set[Segment]:
    """Returns the segment and its peers that were about as slow in the same way."""
    if peer_set is None:
        return {segment}
    excess_ns, lengths = segment.baseline.excess_ns, peer_set.lengths
    noise_ns = TIE_SCATTERS * (lengths[(len(lengths) - 1) // 2] - lengths[len(lengths) // 8])
    if excess_ns < noise_ns:
        return {segment}

    def has_paused(member: Segment) -> bool:
        return 2 * (member.paused_ns - segment.baseline.usual_paused_ns) > excess_ns

    margin_ns = min(max(TIE_SHARE * excess_ns, noise_ns), excess_ns / 3)
    alike = (member for member in peer_set.members if abs(member.length_ns - segment.length_ns) <= margin_ns)
    return {member for member in alike if has_paused(member) == has_paused(segment)}
