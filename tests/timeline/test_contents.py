"""What the timeline of a simulated job shows."""

import pytest

from collexport.analysis.timeline import buffer
from collexport.analysis.timeline.view import NoTimeline
from collexport.export import perfetto
from collexport.protocol.events import END, EXPECT, START, UNEXPECT, Event
from tests.simulation import devices, faults, shapes
from tests.simulation.loops import evaluates, starts_up, training
from tests.simulation.ranks import steps
from tests.simulation.served import Served
from tests.simulation.watching import Watched
from tests.timeline.reading import JOB, text_of, viewed
from tests.timeline.trace_processor import query

TIME, PATH = "work and waits", "critical path"


def stalls(culprit, number, seconds=0.3):
    return lambda rank, step: (rank.rank, step) == (culprit, number) and rank.collect(seconds)


@pytest.fixture(scope="module")
def stalled():
    """Its start-up and its evaluations take longer than its one stall, which is long over at the end."""
    return Watched(training(starts_up(2), evaluates(1, every=70), stalls(2, 30), seconds=40))


def test_the_costliest_step_is_neither_start_up_nor_an_evaluation(stalled):
    trace = viewed(stalled)
    assert trace.about["step"] == 30
    assert trace.longest("steps", JOB) == ("step 30", JOB, pytest.approx(0.4, abs=0.02))
    assert {"step 29", "step 31"} < {each["name"] for each in trace.on("steps", 0)}


def test_a_pause_its_victims_waits_and_the_path_line_up(stalled):
    trace = viewed(stalled)
    (pause,) = trace.on("GC pauses")
    assert (pause["rank"], pause["args"]) == (2, {"where": "train.py:88 in log_step"})
    assert trace.longest(PATH)[0] == "rank 2"
    assert trace.longest(TIME, 2)[0] == "work on the critical path"
    for rank in (0, 1, 3):
        assert trace.longest(TIME, rank) == ("waiting for rank 2", rank, pytest.approx(0.3, abs=0.02))
        wait = max(trace.on(TIME, rank), key=lambda each: each["end"] - each["begin"])
        assert wait["end"] == pytest.approx(pause["end"] + 0.09, abs=0.005)  # its forward and backward pass
        assert sum(each["end"] - each["begin"] for each in trace.on(TIME, rank)) == pytest.approx(
            0.8, abs=0.03
        )
        assert {each["name"] for each in trace.on("calls", rank)} == {"ALLREDUCE world"}
    assert "left out" not in {each["name"] for each in trace.slices}
    assert "running at train.py:40 in step" in {each["name"] for each in trace.on("samples")}


def test_a_recent_step_can_be_chosen_and_an_old_or_future_one_says_why_not(stalled):
    assert viewed(stalled, stalled.steps - 20).about["step"] == stalled.steps - 20
    with pytest.raises(NoTimeline, match="events of step 10 were not kept"):
        viewed(stalled, 10)
    with pytest.raises(NoTimeline, match="there is no step 9999"):
        viewed(stalled, 9999)


def test_an_expected_wait_costs_nothing():
    def saves(rank, step):
        for phase in (EXPECT, UNEXPECT) if (rank.rank, step) == (0, 38) else ():
            rank.events.append(Event(phase, rank.now_ns, *[0] * 13))
            rank.work(0.35 * (phase == EXPECT))

    assert viewed(Watched(training(saves, stalls(2, 20, 0.2), seconds=8))).about["step"] == 20


@pytest.mark.parametrize("own_clocks", [False, True])
@pytest.mark.parametrize("shape", [*shapes.SHAPES, shapes.pipelined])
def test_steps_from_the_rhythm_in_every_shape_and_on_any_clocks(shape, own_clocks):
    trace = viewed(Watched(shape(stalls(1, 25), seconds=5), own_clocks=own_clocks))
    assert trace.longest(PATH)[0] == "rank 1"
    assert trace.longest("GC pauses")[1:] == (1, pytest.approx(0.3, abs=0.01))
    assert "inferred from the rhythm" in trace.about["notes"][1]


@pytest.mark.parametrize("shape", [devices.ddp, devices.fsdp, devices.tensor_parallel])
def test_a_job_on_gpus(shape):
    trace = viewed(devices.watched(shape(stalls(1, 25), seconds=5)))
    assert trace.longest(PATH)[0] == "rank 1"
    assert "the GPU's times" in trace.about["notes"][-1]


def test_without_steps_it_shows_the_longest_delay():
    def program(rank):
        for step in range(12):
            rank.work(0.3)
            stalls(3, 5, 0.8)(rank, step)
            yield from rank.collective(nbytes=4**step)

    watched = Watched(program)
    trace = viewed(watched)
    assert (trace.about["step"], trace.longest(PATH)[0]) == (None, "rank 3")
    with pytest.raises(NoTimeline, match="steps are not known"):
        viewed(watched, 1)


@pytest.fixture(scope="module")
def overlapping():
    @steps(2)
    def program(rank, step):
        stalls(2, 8)(rank, step)
        yield from rank.ddp_backward(0.1, buckets=30)
        rank.step_optimizer()

    return Watched(program, transfer=lambda members, seconds: 0.05)


def test_calls_that_overlap_get_a_bounded_number_of_tracks_and_none_is_lost(overlapping):
    calls = viewed(overlapping).on("calls", 0)
    numbers = sorted(each["args"]["sequence_number"] for each in calls)
    assert len({each["tid"] for each in calls}) == perfetto.MAX_CALL_TRACKS
    assert numbers == list(range(numbers[0], numbers[-1] + 1))
    assert all(each["args"]["end_known"] for each in calls)
    assert any("began_seconds_earlier" in each["args"] for each in calls)


def test_dropped_events_do_not_pass_for_work():
    def keep(rank, event):
        return not (rank == 1 and event.phase in (START, END) and event.sequence in range(60, 64))

    trace = viewed(Watched(training(seconds=5), keep=keep), 31)
    assert trace.longest(TIME, 1)[0] == "unknown"


@pytest.mark.parametrize("allowed_share", [None, 0.3])
def test_a_large_job_shows_its_culprit_and_says_what_is_left_out(allowed_share):
    trace = viewed(Served(shapes.ddp(faults.collects(45), 12), size=80, allowed_share=allowed_share))
    shown = {each["rank"] for each in trace.slices} - {JOB}
    assert trace.longest("GC pauses")[1] == 45
    assert trace.longest(PATH)[0] == "rank 45"
    assert 8 <= len(shown) <= buffer.MAX_RANKS
    assert any(f"{80 - len(shown)} are left out" in each["name"] for each in trace.on("notes"))


@pytest.mark.parametrize("max_slices", [20, 1000])
def test_a_job_with_more_calls_than_fit_keeps_fewer_ranks_and_stays_within_the_limit(monkeypatch, max_slices):
    monkeypatch.setattr(buffer, "MAX_SLICES", max_slices)
    monkeypatch.setattr(buffer, "MAX_EXCERPT_SLICES", 2 * max_slices)
    watched = Watched(shapes.ddp(stalls(5, 6, 1.0), 12, buckets=20, scale=10), size=16)
    assert sum(chunk.size for chunk, _ in watched.timeline._recent) <= max_slices
    assert sum(chunk.size for chunk in watched.timeline.view().excerpt().chunks) <= 2 * max_slices + 16 * 20
    assert len(viewed(watched).about["ranks"]) < 16


def test_perfettos_trace_processor_reads_every_slice(program, overlapping):
    trace = viewed(overlapping)
    problems, counts, waits = query(
        program("node", "install Node.js"),
        text_of(overlapping).encode(),
        "select name, value from stats where value > 0 and severity != 'info'",
        "select count(*) as slices, max(depth) as depth from slice",
        """select process.name as rank, slice.name as wait from slice
        join thread_track on track_id = thread_track.id join thread using (utid) join process using (upid)
        where thread.name = 'work and waits' and dur > 25e7 order by rank""",
    )
    assert (problems, counts) == ([], [(len(trace.slices), 0)])
    assert waits == [
        ("rank 0 (node-0)", "waiting for rank 2"),
        ("rank 1 (node-0)", "waiting for rank 2"),
        ("rank 2 (node-1)", "work on the critical path"),
        ("rank 3 (node-1)", "waiting for rank 2"),
    ]
