"""The reports on seeded simulations and on the stored recordings, compared with those in `pinned/`.

After a change that is meant to alter a verdict, run `python -m tests.analysis.test_pinned` and read the diff.
"""

import json
from functools import partial
from itertools import groupby
from pathlib import Path

import pytest

from tests.analysing import analyze
from tests.simulation import devices, faults, shapes
from tests.simulation.served import Served
from tests.simulation.watching import Watched

PINNED = Path(__file__).parent / "pinned"
RECORDINGS = sorted((Path(__file__).parents[1] / "recording").glob("format-*"))
SECONDS = 16


def simulated(shape, fault, size=4, scale=2, **how):
    return lambda: history(Watched(shape(fault, SECONDS, scale=scale), size, **how))


def served(program, size, **how):
    def report():
        found = history(Served(program, size, **how))
        findings = [finding | {"since": ""} for finding in found["findings"]]
        return found | {"run_id": "", "generated_at": "", "findings": findings}

    return report


def on_device(shape, fault, kind=devices.DeviceRank, **how):
    return lambda: history(devices.watched(shape(fault), kind, **how))


def history(watched):
    """Returns the last report, and each verdict before it with the number of reports that gave it."""
    verdicts = (f"{r.state} {[(f.kind, f.ranks, f.cause) for f in r.findings]}" for r in watched.reports)
    report = watched.last.to_dict()
    del report["ranks"]
    return {"verdicts": [f"{len(list(run))} x {verdict}" for verdict, run in groupby(verdicts)], **report}


def collects_in_turn(rank, step):
    if step % rank.size == rank.rank:
        rank.collect(0.1)


def slow_link(members, age):
    return 0.06 if age > 6 and 2 in members else 0.002


def loses_calls(rank, event):
    return rank != 1 or event.call % 100 >= 5


pipeline = partial(shapes.pipelined, microbatches=4)
CASES = {
    "healthy": simulated(shapes.many_buckets, faults.nothing, own_clocks=True),
    "gc": simulated(shapes.ddp, faults.collects(every=3)),
    "rotating-gc": simulated(shapes.ddp, collects_in_turn, size=8),
    **{cause: simulated(shapes.fsdp, faults.spends(cause, 0.08, 1)) for cause in faults.DOINGS},
    "two-culprits": simulated(
        shapes.prefetching, faults.both(faults.sleeps(0.08, 1), faults.collects(6, every=3)), size=8
    ),
    "slow-node": simulated(
        shapes.tensor_and_data_parallel, faults.slows(1.5, *range(8, 16)), size=24, scale=4, own_clocks=True
    ),
    "slow-link": simulated(shapes.tensor_and_data_parallel, faults.nothing, size=8, transfer=slow_link),
    "dropped-events": simulated(shapes.ddp, faults.sleeps(0.08, 2), keep=loses_calls, unknown_ends=0.01),
    "silent-rank": simulated(shapes.ddp, faults.sleeps(0.08, 2), silent=(3,)),
    "pipeline": simulated(pipeline, faults.slows(1.6, 2)),
    "three-dimensions": simulated(shapes.three_dimensions, faults.spends("data_loading", 0.1, 5), size=8),
    "downsampled": served(
        shapes.prefetching(faults.sleeps(0.2, 37), SECONDS, scale=5), 64, allowed_share=0.7
    ),
    "slow-gpu": on_device(devices.fsdp, faults.slows(1.6, 2)),
    "polled-gc": on_device(devices.tensor_parallel, faults.collects(seconds=0.3), devices.PolledWithGilRank),
    "graph": on_device(devices.graph_on_a_mesh, faults.spends("gc", 0.25, 1, every=4), has_graphs=True),
    **{folder.name: partial(analyze, folder) for folder in RECORDINGS},
}


@pytest.mark.parametrize("name", CASES)
def test_the_report_is_the_pinned_one(name):
    assert json.loads(json.dumps(CASES[name]())) == json.loads((PINNED / f"{name}.json").read_text())


if __name__ == "__main__":
    for name, case in CASES.items():
        (PINNED / f"{name}.json").write_text(json.dumps(case(), indent=1, ensure_ascii=False) + "\n")
