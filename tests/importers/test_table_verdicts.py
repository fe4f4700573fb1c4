"""Tests the verdicts on event tables."""

import functools
import random

import pytest

from tests.analysing import analyze, command
from tests.harness import verdict
from tests.simulation import faults, shapes
from tests.simulation.ranks import play
from tests.simulation.tables import HEADER, as_text, rows_of

SHAPES = [*shapes.SHAPES, shapes.pipelined, shapes.three_dimensions]


@pytest.fixture
def table(tmp_path):
    def table(rows):
        rows = [row.split(",") for row in rows.split()] if isinstance(rows, str) else rows
        (tmp_path / "job.csv").write_text(as_text(rows, header=HEADER))
        return tmp_path / "job.csv"

    return table


def step_seconds(program, size):
    first = play(program, size)[0]
    return first.seconds / first.steps


@pytest.mark.parametrize("shape", SHAPES)
def test_a_slow_rank_is_named_with_its_cost(table, shape):
    slow, fine = (shape(fault, seconds=60, scale=20) for fault in (faults.sleeps(1.0, 5), faults.nothing))
    report = analyze(table(rows_of(slow, 8)))
    assert verdict(report) == [("straggler", [5], "unknown")]
    gained = 1 - step_seconds(fine, 8) / step_seconds(slow, 8)
    assert report["findings"][0]["lost_fraction"] == pytest.approx(gained, abs=0.05)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_balanced_job_is_healthy(table, shape):
    report = analyze(table(rows_of(shape(faults.nothing, seconds=60, scale=20), 8)))
    assert (report["state"], report["findings"]) == ("healthy", [])


@pytest.mark.parametrize("seed", range(3))
def test_a_slow_stage_is_named_however_the_ranks_are_numbered_and_the_rows_ordered(table, seed):
    chance = random.Random(seed)
    numbers = chance.sample(range(8), 8)
    program = shapes.pipelined(faults.nothing, 60, 20, load=lambda stage: 1.6 if stage == 2 else 1)
    rows = rows_of(program, 8, numbers.__getitem__)
    chance.shuffle(rows)
    assert verdict(analyze(table(rows))) == [("straggler", sorted(numbers[4:6]), "unknown")]


@pytest.mark.parametrize(
    ("shape", "size", "seconds", "scale"),
    [
        (shapes.ddp, 16, 80, 20),
        (shapes.pipelined, 16, 80, 20),
        pytest.param(shapes.pipelined, 16, 12, 2, id="short steps"),
        pytest.param(shapes.pipelined, 16, 200, 200, id="few long steps"),
        pytest.param(functools.partial(shapes.pipelined, microbatches=16), 8, 24, 20, id="two replicas"),
    ],
)
@pytest.mark.parametrize("seed", range(4))
def test_sequences_of_uneven_length_blame_no_rank(table, shape, size, seconds, scale, seed):
    def uneven(rank, step):
        replica = rank.rank if shape is shapes.ddp else rank.rank % (size // 4)
        rank.stall = random.Random(f"{seed} {step} {replica}").expovariate(1.5)

    report = analyze(table(rows_of(shape(uneven, seconds=seconds, scale=scale), size)))
    assert verdict(report) == [("rotating", [], "unknown")]


def test_a_fault_that_stopped_long_before_the_end_is_found(table):
    early = faults.during(lambda seconds: seconds < 60, faults.sleeps(0.5, 1))
    report = analyze(table(rows_of(shapes.ddp(early, seconds=240, scale=5))))
    assert verdict(report) == [("straggler", [1], "unknown")]
    assert report["lost_fraction"] == pytest.approx(0.125, abs=0.03)


def test_the_text_leads_with_the_verdict_and_fail_on_narrows_the_exit_code(table):
    path = table(rows_of(shapes.ddp(faults.sleeps(0.05, 2), seconds=10)))
    code, out, _ = command("analyze", path)
    assert (code, out[:22]) == (1, "rank 2 costs this job ")
    assert command("analyze", path, "--fail-on", "hang")[0] == 0


DONE = " ".join(f"{rank},all,ALLREDUCE,0,0,1," for rank in range(3))


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("0,all,ALLREDUCE,1,2,, 1,all,ALLREDUCE,1,2,,", [("hang", [2])]),
        ("0,all,ALLREDUCE,1,2,, 1,p,RECV,0,2,,2", [("hang", [2])]),
        ("0,p,SEND,0,2,,1 1,p,SEND,0,2,,0", [("hang", [0, 1])]),
        ("0,all,ALLREDUCE,1,2,, 1,all,ALLREDUCE,1,2,, 2,all,ALLREDUCE,1,2,,", [("hang", [])]),
        ("0,all,ALLREDUCE,1,2,, 1,all,ALLREDUCE,1,2,, 2,all,BARRIER,1,2,,", [("mismatch", [2])]),
        # A receive that is never answered, while the job goes on.
        ("0,p,RECV,0,0.5,,1 0,all,BARRIER,1,2,3, 1,all,BARRIER,1,2,3, 2,all,BARRIER,1,2,3,", []),
    ],
)
def test_calls_that_never_finished(table, rows, expected):
    assert [found[:2] for found in verdict(analyze(table(f"{DONE} {rows}")))] == expected


def test_a_table_that_lacks_a_rank_is_not_healthy(table):
    rows = [row for row in rows_of(shapes.ddp(faults.nothing, seconds=10)) if row[0] != "1"]
    assert analyze(table(rows))["summary"] == "only 3 of 4 ranks left a trace"


def test_a_table_gives_its_steps_and_with_sizes_its_traffic(tmp_path):
    rows = [
        [str(r), "dp", "ALLREDUCE", str(n), f"{n}.5", f"{n}.75", "1000000"] for n in range(30) for r in (0, 1)
    ]
    (path := tmp_path / "job.csv").write_text(as_text(rows, header=[*HEADER[:-1], "bytes"]))
    report = analyze(path, "--trace", tmp_path / "timeline.json")
    assert (report["steps"]["seconds"], report["steps"]["shares"]["communication"]) == (1, 0.25)
    (traffic,) = report["traffic"]
    assert (traffic["bytes_per_step"], traffic["bus_bytes_per_second"]) == (1e6, 4e6)
    assert "ALLREDUCE" in (tmp_path / "timeline.json").read_text()
    assert report["notes"] == [
        "A table does not tell the job's size or length. This one has 2 ranks and 29.0 s."
    ]
