"""Splits each rank's time into shares, from its finalized segments and the samples of its training thread."""

from collections import deque
from collections.abc import Hashable, Iterable

from collexport.analysis.steps.period import Split, Sums
from collexport.analysis.stragglers.graph.matching import RankCall
from collexport.analysis.stragglers.graph.segment import Segment
from collexport.analysis.stragglers.graph.thread_samples import MAX_SAMPLES
from collexport.analysis.stragglers.graph.timeline import Timeline
from collexport.protocol.events import NO_BACKWARD, REPLAY, Sample
from collexport.report import Cause, Share

MAX_PLACES = 4096
# With a smaller share in GC pauses, a segment on a GPU shows how long its work takes without them.
UNPAUSED_SHARE = 0.1


class RankAccounting:
    """Accounts for one rank's time. On a GPU it is the device's, so host work that it hides is `compute`."""

    def __init__(self, rank: int) -> None:
        self.ranks_per_core = 0.0  # on its machine; 0 if that is unknown
        self._rank = rank
        self._samples: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        self._before: Segment | None = None
        self._unpaused_ns: dict[Hashable, int] = {}  # the latest length at each place of the program

    def add_samples(self, samples: Iterable[Sample], offset_ns: int) -> None:
        self._samples += (
            s._replace(begin_ns=s.begin_ns + offset_ns, end_ns=s.end_ns + offset_ns) for s in samples
        )

    def interrupt(self) -> None:
        self._before = None

    def add(self, segment: Segment, timeline: Timeline, is_on_path: bool, sums: Sums | None) -> None:
        """Adds a segment, and the wait before it, to the sums of its period. Segments must come in order."""
        before, self._before, samples = self._before, segment, []
        while self._samples and self._samples[0].end_ns - self._samples[0].late_ns <= segment.end_ns:
            samples.append(self._samples.popleft())
        if sums is None or before is None or segment.follows_gap:
            return
        sums.rank_ns[self._rank] += (length_ns := segment.end_ns - before.end_ns)
        if not segment.ends_in_wait:
            _add_call(sums, segment.call)
        if timeline.is_unknown(before, segment):
            sums.split.measured_ns["unknown"] += length_ns
            return

        if segment.begin_ns > before.end_ns:
            _add_wait(sums.split, before, segment)
            if segment.lead_ns is not None:
                self._add_hidden(before, segment, samples, timeline, sums)
        splits = (sums.split, sums.on_path) if is_on_path else (sums.split,)
        self._add_work(segment, timeline, splits, sums)
        for sample in samples:
            if sample.end_ns > before.end_ns:
                self._add_contention(sample, sums)
                self._add_sample(sample, segment, timeline, splits, sums)

    def _add_hidden(
        self, before: Segment, segment: Segment, samples: Iterable[Sample], timeline: Timeline, sums: Sums
    ) -> None:
        """What a host does while its GPU waits for a later rank has no share, but would hold it up too."""
        sums.lost_ns["gc", self._rank] += timeline.pauses.total_ns(before.end_ns, segment.begin_ns)
        for sample in samples:
            if sample.activity and before.end_ns <= sample.end_ns < segment.begin_ns:
                sums.lost_ns[sample.activity, self._rank] += sample.weight_ns or 0

    def _add_work(self, segment: Segment, timeline: Timeline, splits: Iterable[Split], sums: Sums) -> None:
        paused_ns = gc_ns = timeline.pauses.total_ns(segment.begin_ns, segment.end_ns)
        if segment.lead_ns is not None:
            gc_ns = self._idle_in_pauses_ns(segment, paused_ns and timeline.pauses.total_ns(*segment.on_host))
        for split in splits:
            split.rest_ns += segment.length_ns - paused_ns
            if paused_ns:
                split.measured_ns["gc"] += gc_ns
                split.measured_ns["compute"] += paused_ns - gc_ns
        if gc_ns:
            sums.lost_ns["gc", self._rank] += gc_ns
            for pause in timeline.pauses.overlapping(*segment.on_host):
                sums.places["gc", pause.where, str(pause.generation)] += pause.end_ns - pause.start_ns

    def _idle_in_pauses_ns(self, segment: Segment, paused_ns: int) -> int:
        """Queued work hides a pause, except for what the segment takes more than it does without one."""
        place = (segment.call.start.description, segment.call.kind_id, segment.ends_in_wait)
        if paused_ns >= UNPAUSED_SHARE * segment.length_ns:
            return max(0, min(paused_ns, segment.length_ns - self._unpaused_ns.get(place, 0)))
        if place in self._unpaused_ns or len(self._unpaused_ns) < MAX_PLACES:
            self._unpaused_ns[place] = segment.length_ns - paused_ns
        return paused_ns

    def _add_contention(self, sample: Sample, sums: Sums) -> None:
        """Ranks that outnumber their machine's cores wait for each other's. No setting would change that."""
        among_ranks_ns = max(0, self.ranks_per_core - 1) * sample.cpu_ns
        starved_ns = (sample.run_queue_ns - among_ranks_ns) * bool(self.ranks_per_core)
        waits: dict[Cause, float] = {"cpu_starved": starved_ns, "gil_contention": sample.gil_ns}
        for cause, waited_ns in waits.items():
            if lost_ns := int(waited_ns * (1 - sample.device_share)):
                sums.split.contention_ns[cause] += lost_ns
                sums.lost_ns[cause, self._rank] += lost_ns
        if sample.holder is not None:
            sums.places["gil_contention", sample.holder_where, sample.holder] += sample.gil_ns

    def _add_sample(
        self, sample: Sample, segment: Segment, timeline: Timeline, splits: Iterable[Split], sums: Sums
    ) -> None:
        """A sample counts where it was due. It may have been taken later, since it needs the GIL."""
        due_ns = sample.end_ns - sample.late_ns
        weight_ns = sample.end_ns - sample.begin_ns if sample.weight_ns is None else sample.weight_ns
        if not weight_ns or due_ns < segment.begin_ns or timeline.pauses.overlapping(due_ns, due_ns + 1):
            return
        weight_ns = max(1, weight_ns - timeline.pauses.total_ns(due_ns, sample.end_ns))
        share = _share_of(sample, has_left=sample.end_ns > segment.end_ns)
        for split in splits:
            split.sampled_ns[share] += weight_ns
            split.samples += 1
        if sample.activity is not None and share == sample.activity:
            sums.lost_ns[sample.activity, self._rank] += weight_ns
            sums.places[sample.activity, sample.where, sample.waits_for_queue] += weight_ns
        if sample.model_input is not None:
            module, elements = sample.model_input
            sums.work.inputs[module] += 1
            sums.work.elements[module] += elements


def _add_call(sums: Sums, call: RankCall) -> None:
    """The gradients' size does not depend on the batch, so their calls must not dilute those whose does."""
    start, key = call.start, (call.group.label, call.start.operation)
    sums.traffic.nbytes[key] += start.nbytes
    sums.work.calls[kind := (key, start.backward == NO_BACKWARD)] += 1
    sums.work.nbytes[kind] += start.nbytes


def _add_wait(split: Split, before: Segment, segment: Segment) -> None:
    last_arrival_ns, measured_ns = segment.last_arrival_ns(before), split.measured_ns
    is_matched = segment.wait.shared_with or segment.wait.dependencies
    measured_ns["waiting" if is_matched else "unknown"] += last_arrival_ns - before.end_ns
    is_replay = before.call.start.flags & REPLAY  # a whole CUDA graph, which mostly computes
    measured_ns["compute" if is_replay else "communication"] += segment.begin_ns - last_arrival_ns


def _share_of(sample: Sample, has_left: bool) -> Share:
    """A thread that `has_left` the segment before it could be sampled was running when the sample was due."""
    if sample.state == "device":
        return "compute"
    if sample.activity is not None:
        return sample.activity
    if sample.state is None:
        return "unknown"
    return "blocked" if sample.state == "asleep" and not has_left else "compute"
