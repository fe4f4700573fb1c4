"""Tests the cost history that the hub keeps, and the heat map that is drawn from it."""

import io
import pickle
import re

import pytest
from rich.console import Console

from collexport.analysis.lost_time_history import COLUMNS
from collexport.export.heat_map import heat_map
from collexport.export.page.document import saved_page
from collexport.export.terminal import Screen
from collexport.protocol.events import SECOND_NS
from tests.page.simulated_hub import hangs, training
from tests.simulation.faults import both, collects, during, sleeps
from tests.simulation.ranks import BOOT_NS
from tests.simulation.served import Served
from tests.simulation.watching import Watched


def heat_of(watched, max_rows=32):
    return heat_map(watched.last, watched.snapshot.lost_time, max_rows)


def test_no_lost_time_goes_missing_as_the_columns_widen():
    watched = Watched(training(collects(seconds=1), 500, 1), batch_ns=2 * SECOND_NS)
    history, totals = watched.snapshot.lost_time, watched.snapshot.caused_delay_ns
    assert history.column_ns == 8 * SECOND_NS
    assert sum(history.lost_ns[2]) == pytest.approx(totals[2, "gc"] + totals[2, "unknown"], rel=1e-3)
    assert heat_of(watched).rows[2].share == pytest.approx(1 / 6, abs=0.01)


def test_a_long_job_takes_no_more_memory_and_shows_its_last_minutes(monkeypatch):
    monkeypatch.setattr("collexport.analysis.steps.history.MAX_ENDS", 256)  # so that both jobs reach it

    def watch(seconds):
        early, late = (
            during(lambda age: age < 100, sleeps(1, 0)),
            during(lambda age: age > seconds - 96, sleeps(1, 3)),
        )
        return Watched(training(both(early, late), seconds, 2), batch_ns=4 * SECOND_NS)

    short, long = watch(1200), watch(3600)
    assert len(pickle.dumps(long.snapshot.lost_time)) < 1.1 * len(pickle.dumps(short.snapshot.lost_time))
    first, *_, last = heat_of(long).rows
    assert len(last.cells) == COLUMNS
    assert first.share < 0.01
    assert sum((share or 0) > 0.1 for share in last.cells[-14:]) >= 10
    assert max(last.cells[:-14]) < 0.1


def test_time_with_dropped_events_is_not_drawn_as_time_without_loss():
    def keep(rank, event):
        return rank != 1 or not 10 < (event.time_ns - BOOT_NS) / SECOND_NS < 20

    cells = heat_of(Watched(training(seconds=30), keep=keep)).rows[1].cells
    assert None not in cells[4:9]
    assert set(cells[11:20]) == {None}


def test_a_rank_that_was_slow_before_is_singled_out_but_not_blamed():
    watched = Watched(training(during(lambda age: age < 30, sleeps(0.5, 13)), 120, 1), size=20)
    heat = heat_of(watched, max_rows=8)
    assert [(row.label, row.is_culprit) for row in heat.singled_out] == [("rank 13", False)]
    assert [row.label for row in heat.rows] == ["0-3", "4-7", "8-11", "12-15", "16-19"]


def test_the_collective_shown_is_the_culprits_and_not_a_costlier_one_off():
    watched = Watched(
        training(both(collects(), lambda rank, step: (rank.rank, step) == (0, 101) and rank.work(2)))
    )
    costliest = watched.snapshot.lost_time.costliest
    assert costliest.example_of(None).late_rank == 0
    shown = costliest.example_of(watched.last.findings[0])
    assert (shown.late_rank, len(shown.pauses)) == (2, 1)


def test_a_hang_that_is_longer_than_the_map_fills_it(hub):
    hub.add(training(hangs(), step_seconds=1))
    hub.run(1100)
    (job,) = hub.jobs.all
    heat = heat_map(job.report, job.snapshot.lost_time, 32)
    assert (set(heat.states), [row.awaited for row in heat.rows]) == ({"hung"}, [0, 0, COLUMNS, 0])
    assert {row.share for row in heat.rows} == {None}


@pytest.mark.parametrize(("seconds", "kept"), [(600, [(2,)]), (1400, [])])
def test_a_finding_that_is_over_is_kept_for_as_long_as_the_map_reaches_back(seconds, kept):
    program = training(during(lambda age: age < 100, sleeps(1, 2)), seconds, 2)
    watched = Watched(program, batch_ns=4 * SECOND_NS)
    assert [finding.ranks for finding in watched.snapshot.lost_time.findings.cleared()] == kept


def test_ranks_that_were_not_followed_are_not_drawn_as_on_time():
    watched = Served(training(sleeps(0.2, 37), 30, 0.5), size=128, allowed_share=0.5)
    followed, heat = set(watched.job.analyzer._stragglers.followed), heat_of(watched, max_rows=128)
    assert len(followed) < 64
    known = {rank for rank, row in enumerate(heat.rows) if row.cells[-5] is not None}
    assert {37, 0} <= known <= followed
    other = min(set(range(128)) - followed)
    assert (heat.rows[other].share, heat.rows[37].share > 0.1) == (None, True)

    console = Console(file=io.StringIO(), width=80)
    console.print(Screen(watched.last, heat, None))
    assert re.search(rf"^rank {other} .*\?{{20}} +\?$", console.file.getvalue(), re.MULTILINE)
    assert re.search(
        r"The arrival of \d+ more is not known", saved_page(watched.last, watched.snapshot.lost_time)
    )
