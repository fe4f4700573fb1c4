"""Tests what the readings of GPUs and hosts add to a finding, and where they must add nothing."""

from dataclasses import replace

import pytest

from collexport.analysis.hardware import Hardware
from collexport.protocol.events import SECOND_NS, Batch, RankIdentity
from collexport.protocol.readings import GpuError, GpuReading, HostReading
from collexport.report import Finding
from tests.simulation.faults import nothing
from tests.simulation.probes import job_info
from tests.simulation.shapes import ddp
from tests.simulation.watching import Watched

SOUND = GpuReading(1980, 60, (), 16, 5, 0)
NOW_NS = 1000 * SECOND_NS


def finding(kind="straggler", ranks=(2,), cause="compute", **evidence):
    texts = {"id": "x", "since": "", "where": None, "summary": "rank 2 costs 20%: it is slow", "remedy": ""}
    who = {"ranks": ranks, "nodes": ("b",) * len(ranks)}
    return Finding(
        kind=kind, cause=cause, lost_seconds=60, lost_fraction=0.2, evidence=evidence, **texts, **who
    )


def explain(found, gpu=lambda rank, second: None, host=lambda rank, second: None):
    hardware = Hardware()
    for second in range(0, 10, 2):
        for rank in range(4):
            source = RankIdentity(rank, "", "ab"[rank // 2], "", 1, "", "python")
            readings = {"gpu_reading": gpu(rank, second), "host_reading": host(rank, second)}
            about = {"job": job_info(), "source": source, "position": 0, "columns": [()]}
            hardware.add(Batch(until_ns=NOW_NS + (second - 10) * SECOND_NS, **about, **readings), 0)
    return hardware.explain(found, NOW_NS)


def on_rank_2(**values):
    return lambda rank, second: SOUND._replace(**values) if rank == 2 else SOUND


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"megahertz": 1110, "throttled_by": ["heat"]}, "is throttled by heat (1,110 MHz; the others 1,980)"),
        ({"megahertz": 1110, "throttled_by": ["its power limit"]}, "is throttled by its power limit"),
        ({"megahertz": 1110}, "runs at a low clock"),
        ({"celsius": 91}, "is hot (91 °C; the others 60)"),
        ({"pcie_width": 4}, "is on a narrow PCIe link (x4; the others x16)"),
        ({"pcie_generation": 1}, "is on a narrow PCIe link (generation 1; the others generation 5)"),
        ({"other_processes": 1}, "is shared with 1 other process"),
    ],
)
def test_a_slow_gpu_that_is_worse_off_than_its_peers_has_the_cause_hardware(values, words):
    found = explain(finding(on_device=True), on_rank_2(**values))
    assert (found.cause, found.summary.startswith(f"rank 2 costs 20%: its GPU {words}")) == ("hardware", True)


@pytest.mark.parametrize(
    "gpu",
    [
        lambda rank, second: SOUND._replace(megahertz=1400, throttled_by=["its power limit"]),
        lambda rank, second: SOUND._replace(megahertz=1500 if rank == 2 or second == 4 else 1980),
        lambda rank, second: SOUND._replace(pcie_generation=1 if rank == 2 and second else 5),
        lambda rank, second: SOUND._replace(other_processes=1, celsius=88),
        lambda rank, second: SOUND._replace(megahertz=1110) if rank == 2 else None,
        lambda rank, second: GpuReading(),
    ],
    ids=["all at the limit", "peers that wait", "a link at rest", "all alike", "no peers", "unsupported"],
)
def test_what_the_peers_share_or_may_be_normal_explains_nothing(gpu):
    assert explain(found := finding(on_device=True), gpu) == found


def test_a_throttled_gpu_does_not_explain_a_delay_on_the_host():
    assert explain(found := finding(cause="gc"), on_rank_2(megahertz=1110, throttled_by=["heat"])) == found


def test_a_reading_alone_makes_no_finding():
    error = GpuError(NOW_NS, "Xid 48", True)
    job = Watched(ddp(nothing, 15), gpu_reading=SOUND._replace(throttled_by=["heat"], errors=[error]))
    assert (job.ever_found(), job.last.state) == (set(), "healthy")


@pytest.mark.parametrize(
    "found", [finding("hang"), finding("hang", ()), finding("rank_lost", cause="unknown")]
)
def test_an_xid_explains_a_hang_or_a_death(found):
    found = explain(found, on_rank_2(errors=[GpuError(NOW_NS - 61 * SECOND_NS, "Xid 79", True)]))
    assert (found.ranks, found.nodes, found.cause) == ((2,), ("b",), "hardware")
    assert found.summary.endswith("; the GPU of rank 2 has reported Xid 79")


@pytest.mark.parametrize(
    ("ranks", "error", "is_shown"),
    [
        ((2,), GpuError(NOW_NS, "Xid 31", False), True),
        ((1,), GpuError(NOW_NS, "Xid 79", True), True),
        ((), GpuError(NOW_NS - 500 * SECOND_NS, "Xid 94", True), False),
    ],
    ids=["of the program", "of another rank", "long ago"],
)
def test_other_xids_change_neither_the_ranks_nor_the_cause(ranks, error, is_shown):
    found = explain(before := finding("hang", ranks), on_rank_2(errors=[error]))
    assert (replace(found, evidence={}), "details" in found.evidence) == (before, is_shown)


def test_a_cpu_limit_swapping_and_an_oom_kill_are_said():
    limited = explain(
        finding(cause="cpu_starved"), host=lambda rank, second: HostReading(second * 10**8 * rank)
    )
    assert limited.evidence["details"] == ["A cgroup's CPU limit holds rank 2 back for 20% of the time."]
    swapping = explain(finding(cause="blocked"), host=lambda rank, second: HostReading(0, 300 * second, 4096))
    assert swapping.evidence["details"] == ["Rank 2 is swapping: 300 major page faults a second."]
    reading = explain(
        found := finding(cause="blocked"), host=lambda rank, second: HostReading(0, 300 * second)
    )
    assert reading == found
    killed = explain(finding("rank_lost"), host=lambda rank, second: HostReading(was_oom_killed=rank == 2))
    assert killed.summary.endswith(", for lack of memory")
