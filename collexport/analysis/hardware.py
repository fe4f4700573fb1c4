"""Explains a finding by the readings of its ranks' GPUs and hosts. A reading alone makes no finding."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import median_high, median_low
from typing import NamedTuple

from collexport.analysis import thresholds
from collexport.analysis.rank_names import agree, rank_list
from collexport.protocol.events import SECOND_NS, Batch
from collexport.protocol.readings import GpuError, GpuReading, HostReading
from collexport.report import Finding

KEPT_READINGS = 8
MAX_LINES = 4
_REPLACE = "Run without this node, and have the GPU checked: `nvidia-smi -q` shows its state."
_REMEDIES = {
    "heat": "Have that node's cooling checked, and run without it until then.",
    "its power limit": "Compare its power limit with the others', in `nvidia-smi -q -d POWER`.",
    "link": "Have that GPU reseated, or its riser checked, and run without it until then.",
    "shared": "End the other processes on that GPU (`nvidia-smi` lists them), or use another.",
}
_CPU_LIMIT = "Raise the CPU limit of its container or its job, or run fewer threads and workers within it."
_OUT_OF_MEMORY = "Give the job more memory, or use less: fewer loader workers, or a smaller prefetch_factor."


class _Reason(NamedTuple):
    text: str
    remedy: str


class Hardware:
    def __init__(self) -> None:
        self._gpus = defaultdict[int, deque[GpuReading]](lambda: deque(maxlen=KEPT_READINGS))
        self._hosts = defaultdict[int, deque[tuple[int, HostReading]]](lambda: deque(maxlen=KEPT_READINGS))
        self._errors: dict[int, list[GpuError]] = {}  # on the common clock
        self._out_of_memory: set[int] = set()
        self._nodes: dict[int, str] = {}

    def add(self, batch: Batch, offset_ns: int) -> None:
        rank = batch.source.rank
        if gpu := batch.gpu_reading:
            self._gpus[rank].append(gpu)
            if gpu.errors:
                self._errors[rank] = [e._replace(time_ns=e.time_ns + offset_ns) for e in gpu.errors]
                self._nodes[rank] = batch.source.node
        if (host := batch.host_reading) and host.was_oom_killed:
            self._out_of_memory.add(rank)
        elif host:
            self._hosts[rank].append((batch.until_ns, host))

    def release(self, rank: int) -> None:
        """Forgets the readings that would go out of date."""
        self._gpus.pop(rank, None)
        self._hosts.pop(rank, None)

    def notes(self) -> list[str]:
        killed = self._out_of_memory
        return [f"The out-of-memory killer has ended {rank_list(killed)}."] if killed else []

    def explain(self, finding: Finding, now_ns: int) -> Finding:
        if finding.kind == "straggler" and finding.evidence.get("on_device"):
            finding = self._explain_slow_gpu(finding)
        elif finding.kind in ("hang", "rank_lost"):
            finding = self._explain_failure(finding, now_ns)
        if finding.kind == "rank_lost" and self._out_of_memory.issuperset(finding.ranks):
            summary = f"{finding.summary}, for lack of memory"
            return _with(replace(finding, summary=summary, remedy=_OUT_OF_MEMORY), [], out_of_memory=True)
        return self._explain_host(finding)

    def _explain_slow_gpu(self, finding: Finding) -> Finding:
        peers = [own for rank, own in self._gpus.items() if rank not in finding.ranks]
        found = {
            rank: list(_reasons(self._gpus[rank], peers)) for rank in finding.ranks if rank in self._gpus
        }
        found = {rank: reasons for rank, reasons in found.items() if reasons}
        lines = [f"The GPU of rank {rank} {reason.text}." for rank, own in found.items() for reason in own]
        if 2 * len(found) <= len(finding.ranks):
            return _with(finding, lines)
        first, whose = (
            next(iter(found.values()))[0],
            "its" if len(finding.ranks) == 1 else f"rank {min(found)}'s",
        )
        summary = f"{finding.summary.rpartition(': ')[0]}: {whose} GPU {first.text}"
        return _with(replace(finding, cause="hardware", summary=summary, remedy=first.remedy), lines[1:])

    def _explain_failure(self, finding: Finding, now_ns: int) -> Finding:
        """Only an error from about the time at which the failure began can explain it."""
        since_ns = now_ns - int(finding.lost_seconds * SECOND_NS) - thresholds.GPU_ERROR_NS
        errors = [
            (rank, e) for rank, own in sorted(self._errors.items()) for e in own if e.time_ns > since_ns
        ]
        failed = {rank: error for rank, error in errors if error.is_of_hardware}
        lines = list(dict.fromkeys(f"The GPU of rank {rank} has reported {e.text}." for rank, e in errors))
        ranks = finding.ranks or tuple(failed)
        if failed.keys().isdisjoint(ranks) or finding.evidence.get("working"):
            return _with(finding, lines)
        rank = min(failed.keys() & set(ranks))
        summary = f"{finding.summary}; the GPU of rank {rank} has reported {failed[rank].text}"
        nodes = finding.nodes or tuple(self._nodes[rank] for rank in ranks)
        found = replace(finding, ranks=ranks, nodes=nodes, cause="hardware", summary=summary, remedy=_REPLACE)
        return _with(found, lines if len(lines) > 1 else [], on_device=True)

    def _explain_host(self, finding: Finding) -> Finding:
        """A bottleneck is that of all ranks."""
        ranks = finding.ranks or (self._hosts.keys() if finding.kind == "bottleneck" else ())
        throttled = self._rates(
            ranks, lambda host: host.throttled_ns / SECOND_NS, thresholds.MIN_THROTTLED_SHARE
        )
        if finding.cause == "cpu_starved" and throttled:
            share = min(1.0, max(throttled.values()))
            line = f"A cgroup's CPU limit holds {rank_list(throttled)} back for {share:.0%} of the time."
            finding = _with(replace(finding, remedy=_CPU_LIMIT), [line], cpu_limit=True)
        faulting = self._rates(ranks, lambda host: host.major_faults, thresholds.MIN_MAJOR_FAULTS)
        if swapping := {
            rank: rate for rank, rate in faulting.items() if self._hosts[rank][-1][1].swapped_bytes
        }:
            rate = f"{max(swapping.values()):,.0f} major page faults a second"
            finding = _with(
                finding, [f"{rank_list(swapping).capitalize()} {agree(swapping, 'is')} swapping: {rate}."]
            )
        return finding

    def _rates(
        self, ranks: Collection[int], counter: Callable[[HostReading], float], least: float
    ) -> Mapping[int, float]:
        """Returns how much the counter grows each second, for the ranks on which that is at least `least`."""
        rates = {}
        for own, rank in ((self._hosts[rank], rank) for rank in ranks if rank in self._hosts):
            (first_ns, first), (last_ns, last) = own[0], own[-1]
            rates[rank] = (counter(last) - counter(first)) * SECOND_NS / max(1, last_ns - first_ns)
        return {rank: rate for rank, rate in rates.items() if rate >= least}


def _reasons(own: Sequence[GpuReading], peers: Sequence[Sequence[GpuReading]]) -> Iterator[_Reason]:
    """Yields the ways in which a GPU is worse off than most of its peers, the weightiest first."""

    def compare(field: str, own_is: Callable[..., int], peers_are: Callable[..., int]) -> tuple[int, int]:
        """Returns zeros if either side is not known."""
        series = [[n for each in one if (n := getattr(each, field)) is not None] for one in (own, *peers)]
        usual = [peers_are(values) for values in series[1:] if values]
        return (own_is(series[0]), median_low(usual)) if series[0] and usual else (0, 0)

    # A GPU that waits draws less power and so runs faster, which makes its lowest clock the one to go by.
    clock, usual_clock = compare("megahertz", median_high, min)
    if clock < thresholds.SLOW_CLOCK_RATIO * usual_clock:
        counts = Counter(reason for reading in own for reason in reading.throttled_by)
        why = next((reason for reason, count in counts.items() if 2 * count >= len(own)), None)
        doing = f"is throttled by {why}" if why else "runs at a low clock"
        yield _Reason(
            f"{doing} ({clock:,} MHz; the others {usual_clock:,})", _REMEDIES.get(why or "", _REPLACE)
        )
    others, usual_others = compare("other_processes", median_low, max)
    if others > usual_others:
        yield _Reason(f"is shared with {others} other process{'es' * (others > 1)}", _REMEDIES["shared"])
    # An idle GPU may slow its link down to save power.
    for field, unit in (("pcie_width", "x"), ("pcie_generation", "generation ")):
        link, usual = compare(field, max, max)
        if link < usual:
            yield _Reason(
                f"is on a narrow PCIe link ({unit}{link}; the others {unit}{usual})", _REMEDIES["link"]
            )
    celsius, usual_celsius = compare("celsius", median_low, max)
    if celsius >= max(thresholds.HOT_CELSIUS, usual_celsius + thresholds.HOTTER_CELSIUS):
        yield _Reason(f"is hot ({celsius} °C; the others {usual_celsius})", _REMEDIES["heat"])


def _with(finding: Finding, lines: Sequence[str], **evidence: object) -> Finding:
    if not (lines or evidence):
        return finding
    details = [*finding.evidence.get("details", ()), *lines[:MAX_LINES]]
    return replace(finding, evidence=finding.evidence | evidence | {"details": details})
