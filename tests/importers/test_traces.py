"""Tests torch.profiler's traces. Those in traces/ are of tests/jobs/unmonitored.py, on gloo and the stand-in.

The stand-in's have no kernels, so traces with kernels come from a simulation.
"""

import gzip
import json
import random
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collexport.importers import text_file
from collexport.importers.profiler import files
from tests.analysing import analyze, command, damaged, refusal, report_or_none, seeded, timeless
from tests.harness import verdict
from tests.simulation import kineto
from tests.simulation.kineto import ddp, fsdp, simulate, tensor_parallel, two_stages, write

REAL = Path(__file__).parent / "traces"
LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"


def slow_gpu(own, step):
    own.speed = 0.6 if own.rank == 2 else 1


def spends(name, ranks=(2,), steps=range(100), microseconds=30_000):
    return lambda own, step: own.spend(microseconds * (own.rank in ranks and step in steps), name)


FAULTS = {
    "compute": slow_gpu,
    "data_loading": spends(LOADER),
    "gc": spends("Python GC"),
    "unknown": spends(None),
}


def clocks(rank):
    return [0, 3_700, -41_000_000, 7_889_238 * 10**6][rank % 4]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gloo-loader", [("straggler", [2], "data_loading")]),
        ("gloo-gc", [("straggler", [2], "gc")]),
        ("gloo-blocked", [("straggler", [2], "unknown")]),
        ("gloo-all_loaders", [("bottleneck", [], "data_loading")]),
        ("nccl-loader", [("straggler", [2], "data_loading")]),
        ("nccl2-loader", [("straggler", [2], "data_loading")]),
    ],
)
@pytest.mark.parametrize("clock_us", [lambda rank: 0, clocks], ids=["one clock", "four clocks"])
def test_real_traces_name_the_fault(tmp_path, name, expected, clock_us):
    for rank in range(4):
        trace = json.loads(gzip.decompress((REAL / name / f"rank{rank}.json.gz").read_bytes()))
        trace["traceEvents"] = [each | {"ts": each["ts"] + clock_us(rank)} for each in trace["traceEvents"]]
        (tmp_path / f"{3 - rank}.json").write_text(json.dumps(trace, sort_keys=True))
    report = analyze(tmp_path)
    assert verdict(report) == expected
    assert report["findings"][0]["lost_fraction"] == pytest.approx(0.72, abs=0.05)
    assert report["findings"][0]["evidence"]["steps_seen"] == report["steps"]["count"] == 4


def test_a_sound_job_is_healthy_only_if_its_kernels_are_seen():
    assert [analyze(REAL / f"{name}-none")["state"] for name in ("gloo", "nccl2")] == ["healthy", "unknown"]


@pytest.mark.parametrize("cause", FAULTS)
@pytest.mark.parametrize(
    ("shape", "metadata"),
    [
        (ddp, "none"),
        (ddp, "sequences"),
        (fsdp, "groups"),
        (tensor_parallel, "groups"),
        (two_stages, "sequences"),
    ],
)
def test_a_straggler_is_named_with_its_cause_and_cost(tmp_path, shape, metadata, cause):
    slow, fine = simulate(shape, FAULTS[cause], metadata=metadata), simulate(shape)
    report = analyze(write(tmp_path, slow, clocks))
    assert verdict(report) == [("straggler", [2], cause)]
    assert report["findings"][0]["lost_fraction"] == pytest.approx(1 - fine[0].host / slow[0].host, abs=0.05)


@pytest.mark.parametrize("shape", [ddp, fsdp, tensor_parallel, two_stages])
@pytest.mark.parametrize("steps", [1, 2, 6, 30])
def test_a_balanced_job_has_no_finding_and_is_healthy_only_with_enough_steps(tmp_path, shape, steps):
    report = analyze(write(tmp_path, simulate(shape, steps=steps), clocks))
    assert (report["findings"], report["steps"]["count"]) == ([], steps)
    if shape is not two_stages:  # stages are compared only over seconds
        assert report["state"] == ("healthy" if steps > 2 else "unknown")


@pytest.mark.parametrize(
    ("steps", "late_in", "expected"),
    [
        (1, [0], None),
        (6, [3], None),
        (6, [1, 4], None),
        (2, [0, 1], "may still be chance"),
        (3, [0, 1, 2], "seldom"),
    ],
)
def test_few_steps_prove_only_what_recurs(tmp_path, steps, late_in, expected):
    report = analyze(write(tmp_path, simulate(ddp, spends(LOADER, steps=late_in), steps)))
    if expected is None:
        assert (report["state"], report["findings"]) == ("unknown", [])
    else:
        assert verdict(report) == [("straggler", [2], "data_loading")]
        assert expected in report["findings"][0]["evidence"]["details"][-1]


@pytest.mark.parametrize("steps", [4, 30])
@pytest.mark.parametrize(
    ("ranks", "expected"),
    [((1, 2), ("straggler", [1, 2])), (range(8), ("bottleneck", []))],
    ids=["two", "all"],
)
def test_several_slow_loaders(tmp_path, steps, ranks, expected):
    report = analyze(write(tmp_path, simulate(ddp, spends(LOADER, ranks), steps, size=8)))
    assert verdict(report) == [(*expected, "data_loading")]


def test_a_different_late_rank_in_each_step_blames_nobody(tmp_path):
    ranks = simulate(ddp, lambda own, step: own.spend(30_000 * (own.rank == step % 4)), steps=6)
    assert analyze(write(tmp_path, ranks))["findings"] == []


def test_a_pause_that_queued_work_hides_costs_nothing(tmp_path):
    def shape(ranks, kernels):
        kineto.compute(ranks * 8, kernels)
        ranks[2].spend(30_000, "Python GC")
        ddp(ranks, kernels)

    report = analyze(write(tmp_path, simulate(shape, steps=6)))
    assert (report["state"], report["steps"]["shares"]["gc"]) == ("healthy", 0)


def test_the_split_counts_only_the_transfer_that_nothing_overlaps(tmp_path):
    ranks = simulate(ddp, spends(LOADER, range(4), microseconds=2000))
    report, step_us = analyze(write(tmp_path, ranks)), ranks[0].host / 4
    expected = {"communication": kineto.TRANSFER_US, "data_loading": 2300, "compute": 9 * kineto.KERNEL_US}
    for name, microseconds in expected.items():
        assert report["steps"]["shares"][name] == pytest.approx(microseconds / step_us, abs=0.01)
    assert report["steps"]["seconds"] == pytest.approx(step_us / 1e6, rel=0.01)
    (traffic,) = report["traffic"]
    assert traffic["bytes_per_step"] == pytest.approx(kineto.LAYERS * 2 * kineto.ELEMENTS, rel=0.02)
    assert traffic["bus_bytes_per_second"] == pytest.approx(1.5 * 2 * kineto.ELEMENTS / 0.002, rel=0.02)


@pytest.mark.parametrize("clock_us", [lambda rank: 0, lambda rank: 900_000 * (rank // 2)])
def test_groups_that_only_the_configuration_names_are_told_apart_by_their_times(tmp_path, clock_us):
    ranks = simulate(tensor_parallel, FAULTS["data_loading"], metadata="none")
    for own in ranks:
        own.metadata = "groups"
    assert verdict(analyze(write(tmp_path, ranks, clock_us))) == [("straggler", [2], "data_loading")]


@pytest.mark.parametrize("metadata", ["none", "groups", "sequences"])
@pytest.mark.parametrize("marks", ["steps", "optimizer"])
@pytest.mark.parametrize("seed", range(3))
def test_profilers_that_start_and_stop_apart(tmp_path, metadata, marks, seed):
    chance = random.Random(seed)
    for fault, expected in ((slow_gpu, [[2]]), (lambda own, step: None, [])):
        ranks = simulate(ddp, fault, steps=8, metadata=metadata)
        limits = [(chance.uniform(0, 0.1) * own.host, chance.uniform(0.9, 1) * own.host) for own in ranks]

        def keeps(rank, event, limits=limits):
            is_marked = marks == "steps" or "ProfilerStep" not in event["name"]
            return is_marked and limits[rank][0] <= event["ts"] <= limits[rank][1] - event["dur"]

        assert [found[1] for found in verdict(analyze(write(tmp_path, ranks, clocks, keeps)))] == expected


def test_an_untraced_rank_that_is_slower_still_leaves_the_others_unblamed(tmp_path):
    ranks = simulate(ddp, lambda own, step: own.spend({1: 30_000, 2: 90_000}.get(own.rank, 0)))
    (write(tmp_path, ranks) / "trace-2.json").unlink()
    report = analyze(tmp_path)
    assert (report["findings"], report["summary"]) == ([], "only 3 of 4 ranks left a trace")


def test_traces_that_cannot_be_compared_say_why(tmp_path):
    one, other = write(tmp_path / "a", simulate(ddp, slow_gpu)), write(tmp_path / "b", simulate(fsdp))
    assert "only one rank" in analyze(one / "trace-2.json")["summary"]
    report = analyze(one / "trace-2.json", other / "trace-0.json")
    assert (report["state"], report["findings"]) == ("unknown", [])
    assert "cannot be matched" in report["summary"]


def test_of_several_cycles_the_latest_is_taken(tmp_path, monkeypatch):
    write(tmp_path / "iteration_10", simulate(ddp))
    monkeypatch.setattr(kineto, "FIRST_STEP", 100)
    write(tmp_path / "iteration_100", simulate(ddp, slow_gpu), lambda rank: 10**7)
    report = analyze(tmp_path)
    assert verdict(report) == [("straggler", [2], "compute")]
    assert "4 other traces" in report["notes"][-1]


def test_the_page_and_the_timeline(tmp_path):
    folder, page, timeline = (
        write(tmp_path / "in", simulate(ddp, slow_gpu), clocks),
        tmp_path / "p",
        tmp_path / "t",
    )
    assert command("analyze", folder, "--html", page, "--trace", timeline, "--step", 11)[::2] == (1, [])
    assert "rank 2 costs this job" in page.read_text()
    calls = [
        each
        for each in json.loads(timeline.read_text())["traceEvents"]
        if "ALLREDUCE" in each.get("name", "")
    ]
    assert len({each["pid"] for each in calls}) == 4
    assert max(each["ts"] for each in calls) - min(each["ts"] for each in calls) < 10**6
    assert "part of the input" in refusal(folder, "--trace", folder / "trace-0.json")


def test_processes_give_the_same_report(monkeypatch):
    alone = analyze(REAL / "gloo-gc")
    monkeypatch.setattr(files, "MIN_PARALLEL_BYTES", 0)
    assert timeless(analyze(REAL / "gloo-gc")) == timeless(alone)


def test_bytes_that_are_no_json_in_a_name_change_nothing(tmp_path):
    sound = analyze(write(tmp_path, simulate(ddp, slow_gpu)))
    for path in tmp_path.iterdir():
        path.write_bytes(
            b"\xef\xbb\xbf" + path.read_bytes().replace(b"gemm", b"ge\xff\x01\nmm").replace(b", ", b",\r\n")
        )
    assert timeless(analyze(tmp_path)) == timeless(sound)


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("share", [0.01, 0.5, 0.9, 0.99])
def test_a_trace_that_is_cut_off_accuses_no_other_rank(tmp_path, rank, share):
    path = shutil.copytree(REAL / "gloo-loader", tmp_path / "in") / f"rank{rank}.json.gz"
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    report = analyze(path.parent)
    assert report["state"] != "healthy"
    assert [found[1] for found in verdict(report)] in ([[2]], *[[]] * (share < 0.99))


def test_a_trace_beyond_the_limit_is_refused_unread(monkeypatch):
    monkeypatch.setattr(text_file, "MAX_BYTES", 20_000)
    assert "is too large" in refusal(REAL / "gloo-gc")


SMALL = simulate(tensor_parallel, slow_gpu, steps=2, size=2, kernels=1)
VALUES = st.sampled_from(
    [None, -1, 0, 2**70, 1e300, 0.5, "", "send", "ProfilerStep#0", "gloo:recv", [], [[]], {}]
)


@settings(seeded, max_examples=100)
@given(st.data())
def test_any_damage_gives_a_report_or_one_line(tmp_path_factory, data):
    path = write(tmp_path_factory.getbasetemp() / "fuzzed-traces", SMALL) / "trace-1.json"
    trace = json.loads(path.read_text())
    events = trace["traceEvents"]
    for _ in range(data.draw(st.integers(0, 12))):
        event = data.draw(st.sampled_from(events))
        parts = [event, event, event["args"], trace["distributedInfo"]]
        part = data.draw(st.sampled_from([each for each in parts if each and isinstance(each, dict)]))
        part[data.draw(st.sampled_from(sorted(part)))] = data.draw(VALUES | st.integers(0, 10**6))
    content = json.dumps(trace).encode()
    path.write_bytes(data.draw(st.just(content) | damaged(content)))
    report = report_or_none(path.parent, "--html", path.parent.parent / "fuzzed.html")
    assert report is None or report["ranks"]
