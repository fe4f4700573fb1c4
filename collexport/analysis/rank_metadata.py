"""Adds to a report what the ranks send about themselves: their nodes, their GPUs and their probes' errors."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count

from collexport.analysis.rank_names import rank_list, ranks_by_value
from collexport.protocol.events import Batch, Device, RankIdentity
from collexport.report import SLOW_KINDS, Finding

MAX_DEVICES = 8
_HOST_TIMING_CAVEAT = "This was judged by what the hosts have queued: a GPU may have stopped before that."


class Nodes:
    """Names the nodes. Ranks that share memory are one node, which gets the name that the first gives it.

    A host's name proves nothing: containers share one, and one machine may have several.
    """

    def __init__(self) -> None:
        self._names: dict[str, str] = {}  # by memory
        self._taken: set[str] = set()

    def named(self, source: RankIdentity) -> RankIdentity:
        if source.is_node_given or not source.memory:
            self._taken.add(source.node)
            return source
        if source.memory not in self._names:
            names = (f"{source.node}#{number}" if number > 1 else source.node for number in count(1))
            self._names[source.memory] = next(name for name in names if name not in self._taken)
            self._taken.add(self._names[source.memory])
        name = self._names[source.memory]
        return source if name == source.node else replace(source, node=name)


class ProbeErrors:
    """Counts the errors that the ranks' probes have caught, and notes what the report lacks as a result."""

    def __init__(self) -> None:
        self._counts: dict[int, dict[str, int]] = {}  # by rank and stage

    @property
    def total(self) -> int:
        return sum(sum(counts.values()) for counts in self._counts.values())

    def add(self, batch: Batch) -> None:
        if batch.errors:
            self._counts[batch.source.rank] = dict(batch.errors)

    def notes(self) -> list[str]:
        stages = {rank: " and ".join(counts) for rank, counts in self._counts.items()}
        return [
            f"On {rank_list(ranks)}, monitoring goes on without {names}: the job's log has the error."
            for names, ranks in ranks_by_value(stages)
        ]


def unseen_notes(ways: Mapping[int, str]) -> list[str]:
    return [
        f"Some calls of {rank_list(ranks)} are not seen, since they go through {way}. "
        "A hang or a delay in those can be missed."
        for way, ranks in ranks_by_value(ways)
    ]


def device_notes(devices: Mapping[int, Device]) -> list[str]:
    problems = {rank: device.problem for rank, device in devices.items() if device.problem}
    return [
        f"The GPU of {rank_list(ranks)} is not timed ({problem}). Stragglers could go unseen."
        for problem, ranks in ranks_by_value(problems)
    ]


def with_devices(finding: Finding, devices: Mapping[int, Device]) -> Finding:
    if not devices:
        return finding
    own = {rank: devices[rank] for rank in finding.ranks if rank in devices}
    evidence = finding.evidence | {
        "devices": [
            {"rank": rank, "type": device.type, "index": device.index_on_rank, "uuid": device.uuid}
            for rank, device in own.items()
        ]
    }
    details = list(evidence.get("details", ()))
    if evidence.get("on_device"):
        details += [f"rank {rank} runs on {_name(device)}" for rank, device in own.items()][:MAX_DEVICES]
    if finding.kind in SLOW_KINDS:
        evidence["timing"] = "host" if any(device.problem for device in own.values()) else "device"
    elif finding.kind == "hang":
        is_host_timed = not all(device.is_followed for device in devices.values())
        evidence["timing"] = "host" if is_host_timed else "device"
        details += [_HOST_TIMING_CAVEAT] * is_host_timed
    return replace(finding, evidence=evidence | {"details": details})


def _name(device: Device) -> str:
    return f"{device.type}:{device.index_on_rank}" + (f" ({device.uuid})" if device.uuid else "")
