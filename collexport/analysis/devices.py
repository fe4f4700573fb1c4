"""Says in a report which accelerators its ranks have, and what it means where those are not timed."""

from collections.abc import Mapping
from dataclasses import replace

from collexport.analysis.rank_names import rank_list
from collexport.analysis.stuck.phrases import sides
from collexport.events import Device
from collexport.report import SLOW_KINDS, Finding

MAX_NAMED = 8
_HANG_WEAKENED = "This was judged by what the hosts have queued: a GPU may have stopped before that."


def notes(devices: Mapping[int, Device]) -> list[str]:
    problems = {rank: device.problem for rank, device in devices.items() if device.problem}
    return [
        f"The GPU of {rank_list(ranks)} is not timed ({problem}). Stragglers could go unseen."
        for problem, ranks in sides(problems)
    ]


def annotated(finding: Finding, devices: Mapping[int, Device]) -> Finding:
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
        details += [f"rank {rank} runs on {_name(device)}" for rank, device in own.items()][:MAX_NAMED]
    if finding.kind in SLOW_KINDS:
        evidence["timing"] = "host" if any(device.problem for device in own.values()) else "device"
    elif finding.kind == "hang":
        is_weak = not all(device.is_followed for device in devices.values())
        evidence["timing"] = "host" if is_weak else "device"
        details += [_HANG_WEAKENED] * is_weak
    return replace(finding, evidence=evidence | {"details": details})


def _name(device: Device) -> str:
    return f"{device.type}:{device.index_on_rank}" + (f" ({device.uuid})" if device.uuid else "")
