"""Tests traces of real GPU jobs with known faults. They are not ours: docs/figures.md says whose they are."""

import csv
import gzip
import random
import shutil

import pytest

from tests.analysing import analyze, timeless
from tests.harness import ROOT, verdict
from tests.simulation.tables import as_text

DATA = ROOT.parent / "shared" / "data"
TABLES = [("one-slow-worker", [0], 0.49), ("slow-last-stage", [6, 7], 0.15)]
DUMPS = [("lock_gil", [9, 14]), ("gpu_error", [12, 14])]

pytestmark = [
    pytest.mark.extended,
    pytest.mark.skipif(not DATA.is_dir(), reason=f"the traces of real GPU jobs are not in {DATA}"),
]


@pytest.mark.parametrize(("name", "ranks", "lost_fraction"), TABLES)
def test_an_event_table_in_any_order_and_numbering(tmp_path, name, ranks, lost_fraction):
    report = analyze(DATA / f"{name}.csv.gz")
    assert verdict(report) == [("straggler", ranks, "unknown")]
    assert report["findings"][0]["lost_fraction"] == pytest.approx(lost_fraction, abs=0.05)

    with gzip.open(DATA / f"{name}.csv.gz", "rt") as file:
        _, *rows = csv.reader(file)
    chance, path = random.Random(0), tmp_path / "job.csv"
    chance.shuffle(rows)
    path.write_text(as_text(rows))
    assert timeless(analyze(path)) == timeless(report)

    numbers = chance.sample(range(report["world_size"]), report["world_size"])
    new = {"": "", **{str(old): str(number) for old, number in enumerate(numbers)}}
    path.write_text(as_text([[new[row[0]], *row[1:6], new[row[6]]] for row in rows]))
    renumbered = analyze(path)
    assert verdict(renumbered) == [("straggler", sorted(numbers[rank] for rank in ranks), "unknown")]
    assert renumbered["lost_fraction"] == pytest.approx(report["lost_fraction"], abs=0.005)


@pytest.mark.parametrize(("name", "ranks"), DUMPS)
def test_dumps_also_without_those_of_the_faulty_ranks(tmp_path, name, ranks):
    assert verdict(analyze(DATA / "flight-recorder" / name)) == [("hang", ranks, "unknown")]
    for rank in set(range(16)) - set(ranks):
        shutil.copyfile(DATA / "flight-recorder" / name / f"_dump_{rank}", tmp_path / f"_dump_{rank}")
    assert verdict(analyze(tmp_path)) == [("hang", ranks, "unknown")]


def test_one_profiled_step_shows_who_came_last_and_proves_no_straggler():
    report = analyze(DATA / "profiler-traces" / "dlrm-8-ranks")
    assert (report["state"], report["findings"], report["steps"]["count"]) == ("unknown", [], 1)
    assert (
        "Of 8 collectives, the last to arrive was rank 7 at 5, rank 5 at 2, rank 4 at 1." in report["notes"]
    )


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("two-of-128-ranks", "cannot be matched"),
        ("single-ranks", "nothing to compare"),
        ("single-ranks/nccl_data.json.gz", "only one rank"),
        ("single-ranks/rank_not_found.json.gz", "only one rank"),
        ("single-ranks/rank-34.Jul_15_10_52_41.1074.pt.trace.json.gz", "only one rank"),
    ],
)
def test_profiler_traces_that_cannot_be_compared(name, reason):
    report = analyze(DATA / "profiler-traces" / name)
    assert (report["state"], report["findings"]) == ("unknown", [])
    assert reason in report["summary"]
