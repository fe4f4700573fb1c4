import errno
import json
import shutil
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from collexport.analysis.inputs import RankReconnected
from collexport.analysis.lost_time_history import LostTimeHistory
from collexport.analysis.timeline.buffer import TimelineBuffer
from collexport.export.heat_map import heat_map
from collexport.hub.jobs.registry import Jobs
from collexport.protocol import rank_table
from collexport.protocol.events import SECOND_NS, ExitInfo
from collexport.recording import recorder, runs
from collexport.recording.replay import as_published, replay
from collexport.recording.runs import Run
from collexport.recording.writer import RunWriter
from tests.analysing import analyze, command, damaged, refusal, report_or_none, seeded
from tests.harness import verdict
from tests.hub.feeding import feed, leaving, with_pauses
from tests.recording.recorded import record
from tests.simulation import faults, shapes
from tests.simulation.probes import job_info
from tests.simulation.ranks import BOOT_NS
from tests.simulation.served import Served

GC = [("straggler", [2], "gc")]
EVENTS = "events-000000.gz"

pytestmark = pytest.mark.parallel


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    job, _ = record(tmp_path_factory.mktemp("runs"), with_pauses(9), alter=leaving("finished", 8))
    return job.recorder.path


@pytest.fixture
def copy(original, tmp_path):
    return lambda: Path(shutil.copytree(original, tmp_path / "run", dirs_exist_ok=True))


def test_a_recording_gives_the_hubs_report_from_its_events_alone(tmp_path):
    job, log = record(tmp_path, with_pauses(20), alter=leaving("finished", 18))
    folder = job.recorder.path
    assert log[0] == f"this run is recorded in {folder}"
    assert json.loads((folder / "report.json").read_text()) == job.report.to_dict()
    (folder / "report.json").unlink()
    assert analyze(folder) == analyze(folder / EVENTS) == job.report.to_dict()
    assert verdict(job.report.to_dict()) == GC


@pytest.mark.parametrize("cap_bytes", [10**8, 100_000])
def test_a_finding_that_has_cleared_is_reported_also_when_its_events_are_gone(tmp_path, cap_bytes):
    job, _ = record(tmp_path, with_pauses(150, until=20), cap_bytes, alter=leaving("finished", 145))
    folder = job.recorder.path
    assert job.report.findings == ()
    assert sum(path.stat().st_size for path in folder.iterdir()) <= cap_bytes
    assert (max(numbers := Run(folder).segments()) < len(numbers)) == (cap_bytes == 10**8)
    report = analyze(folder)
    assert (report["state"], verdict(report), report["findings"][0]["cleared"]) == ("finished", GC, True)
    assert report["findings"][0]["lost_fraction"] == pytest.approx(0.33, abs=0.05)
    assert "was over by" in command("analyze", folder)[1]


def test_a_damaged_table_of_ranks_is_noted(tmp_path, monkeypatch):
    monkeypatch.setattr(rank_table, "MAX_INLINE_RANKS", 2)
    folder = record(tmp_path, shapes.ddp(faults.nothing, 5))[0].recorder.path
    assert len(as_published(Run(folder)).ranks) == 4
    (folder / "ranks.json.gz").write_bytes(b"")
    assert "ranks.json.gz is damaged" in as_published(Run(folder)).notes[-1]


def test_a_capped_recording_keeps_the_events_around_a_finding_and_the_sums_of_the_whole_run(tmp_path):
    fault = faults.during(lambda age: 100 < age < 115, faults.collects(every=3))
    job, _ = record(tmp_path, shapes.ddp(fault, 400, scale=2), 200_000, alter=leaving("finished", 395))
    run, lost_time, timeline = Run(job.recorder.path), LostTimeHistory(is_whole=True), TimelineBuffer()
    assert sum(path.stat().st_size for path in run.folder.iterdir()) <= 200_000
    assert (0 not in run.segments(), len(run.segments()) < max(run.segments()) / 2) == (True, True)

    report = replay(run, lost_time=lost_time, timeline=timeline)
    assert 100 < (timeline.view().excerpt().step.begin_ns - BOOT_NS) / SECOND_NS < 115
    heat = heat_map(report, lost_time, 4)
    assert len(heat.rows[2].cells) * heat.column_seconds > 390
    assert heat.rows[0].cells == heat_map(report, job.recorder.history, 4).rows[0].cells
    assert sum(lost_time.lost_ns[2]) == pytest.approx(sum(job.recorder.history.lost_ns[2]), rel=0.01)
    assert sum(period.sums.steps for period in lost_time.steps.periods) > 0.99 * job.report.steps.count

    (run.folder / "history.json.gz").write_bytes(b"")
    assert "history.json.gz is damaged" in replay(Run(run.folder), lost_time=LostTimeHistory()).notes[-1]
    (run.folder / "report.json").unlink()
    assert verdict(analyze(run.folder)) == GC


def test_the_ranks_of_a_large_job_have_a_file_of_their_own(tmp_path):
    archive = recorder.Archive(tmp_path, 10**8, "")
    served = Served(shapes.ddp(faults.nothing, 2, scale=5), 136, archive=archive)
    served.jobs.close()
    served.job.recorder.join(60)
    assert (served.job.recorder.path / "report.json").stat().st_size < 3000
    assert [info["node"] for info in analyze(served.job.recorder.path)["ranks"]][::135] == [
        "node-0",
        "node-16",
    ]


def test_the_newest_events_of_a_capped_recording_can_be_analysed(tmp_path):
    job, _ = record(tmp_path, with_pauses(150), 100_000)
    (job.recorder.path / "report.json").unlink()
    report = analyze(job.recorder.path)
    assert (verdict(report), report["generated_at"]) == (GC, job.report.generated_at)
    assert "are gone" in report["notes"][-1]


@pytest.mark.parametrize("where", ["here", "on another host"])
def test_a_run_whose_end_was_not_recorded_is_not_healthy(tmp_path, monkeypatch, where):
    job, _ = record(tmp_path, with_pauses(10, culprit=None))
    if where != "here":
        monkeypatch.setattr("socket.gethostname", lambda: where)
    assert (job.report.state, analyze(job.recorder.path)["state"]) == ("healthy", "unknown")


def test_an_exception_is_judged_although_the_hub_did_not_live_to_do_so(tmp_path):
    def fails(batch):
        if batch.until_ns == last_ns and batch.source.rank == 1:
            return replace(batch, farewell=ExitInfo("failed", last_ns, error="ValueError: no"))
        return batch

    last_ns = BOOT_NS + 5 * 10**9
    jobs = Jobs(shared=False, archive=recorder.Archive(tmp_path, 10**8, ""))
    job, _ = feed(jobs, with_pauses(9, culprit=None), alter=fails, until_ns=last_ns)
    job.close()
    job.recorder.join(60)
    report = analyze(job.recorder.path)
    assert (job.report.findings, report["state"]) == ((), "failed")
    assert verdict(report) == [("rank_lost", [1], "unknown")]


def test_a_capped_recording_that_has_lost_its_history_says_so(tmp_path):
    job, _ = record(tmp_path, with_pauses(150, until=20), 100_000, alter=leaving("finished", 145))
    (job.recorder.path / "cleared.json").unlink()
    report = analyze(job.recorder.path)
    assert (report["state"], "cleared.json" in report["notes"][-1]) == ("unknown", True)


def test_a_folder_that_cannot_be_made_costs_one_warning(tmp_path):
    (tmp_path / "file").touch()
    job, log = record(tmp_path / "file" / "runs", with_pauses(10))
    assert verdict(job.report.to_dict()) == GC
    assert [line[:27] for line in log if "record" in line] == ["this run cannot be recorded"]


def test_a_disk_that_fills_costs_one_warning_and_what_was_written_opens(tmp_path, monkeypatch):
    append, room = RunWriter.append, iter(range(120))

    def append_until_full(self, data):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        append(self, data)

    def in_step(batch):
        if batch.until_ns > 1015 * 10**9:
            jobs.all[0].recorder.join(60)
        return batch

    monkeypatch.setattr(RunWriter, "append", append_until_full)
    jobs = Jobs(shared=False, archive=recorder.Archive(tmp_path, 10**8, ""))
    job, logs = feed(jobs, with_pauses(20), alter=in_step)
    assert sum("No space left on device" in line for line in logs[0]) == 1
    assert verdict(analyze(job.recorder.path)) == verdict(job.report.to_dict()) == GC


def test_a_disk_that_hangs_does_not_hold_up_the_hub(tmp_path, monkeypatch):
    is_back = threading.Event()
    monkeypatch.setattr(RunWriter, "append", lambda self, data: is_back.wait())
    monkeypatch.setattr(recorder, "MAX_BACKLOG_BYTES", 50_000)
    job, logs = feed(Jobs(shared=False, archive=recorder.Archive(tmp_path, 10**8, "")), with_pauses(10))
    is_back.set()
    assert verdict(job.report.to_dict()) == GC
    assert sum("the disk does not keep up" in line for line in logs[0]) == 1


def test_a_disk_that_has_taken_nothing_for_a_minute_is_given_up(tmp_path, monkeypatch):
    is_back, clock = threading.Event(), SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(RunWriter, "append", lambda self, data: is_back.wait())
    monkeypatch.setattr(recorder, "time", clock)
    own, problems = recorder.Recorder(recorder.Archive(tmp_path, 10**8, ""), job_info(), "run"), []
    for seconds in (0, 59, 61):
        clock.monotonic = lambda seconds=seconds: seconds
        own.write(RankReconnected(0))
        problems.append("does not keep up" in (own.problem or ""))
    is_back.set()
    assert problems == [False, False, True]


def test_a_jobs_name_cannot_lead_out_of_the_folder(tmp_path):
    job, _ = record(tmp_path, with_pauses(1), info=replace(job_info(), name="../../a/b"))
    assert job.recorder.path.parent == tmp_path
    assert analyze(job.recorder.path)["job"] == "../../a/b"


def test_a_newer_format_says_to_upgrade(copy):
    folder = copy()
    (folder / "run.json").write_text(
        json.dumps({"format": "collexport recording", "version": runs.VERSION + 1})
    )
    assert "Upgrade collexport" in refusal(folder)
    assert "Upgrade collexport" in refusal(folder.parent)


@pytest.mark.parametrize(("name", "cause"), [("run.json", "missing, damaged"), (EVENTS, "cut off")])
def test_an_empty_file_gets_one_line(copy, name, cause):
    folder = copy()
    (folder / name).write_bytes(b"")
    assert cause in refusal(folder)


@seeded
@given(st.floats(0.05, 0.99))
def test_what_is_left_of_a_cut_off_recording_is_used_and_the_report_says_so(copy, share):
    folder = copy()
    (folder / "report.json").unlink()
    data = (folder / EVENTS).read_bytes()
    (folder / EVENTS).write_bytes(data[: int(share * len(data))])
    report = analyze(folder)
    assert verdict(report) in ([], GC)
    assert report["state"] != "healthy"
    # A cut between two flushes after the job's end is what a kill leaves, and has lost nothing.
    assert report["notes"] or (report["state"], verdict(report)) == ("finished", GC)


@seeded
@given(st.data(), st.sampled_from([EVENTS, "run.json", "report.json", "cleared.json"]))
def test_no_damage_gives_a_traceback_or_blames_another_rank(copy, data, name):
    path = copy() / name
    path.write_bytes(data.draw(damaged(path.read_bytes().ljust(16))))
    report = report_or_none(path.parent)
    assert report is None or verdict(report) in ([], GC)


@pytest.mark.parametrize("version", range(1, runs.VERSION + 1))
def test_a_recording_of_each_released_format_opens_whole(version):
    """These were written by the release that brought the format, and are never made anew.

    Four real ranks: rank 2 collects for a while, then rank 1 sleeps until all are killed. In the first,
    rank 1 is killed ahead of the others; in the second, they are on two nodes. In the third they are on the
    test device, which is slow on rank 2 and then stops on rank 1. In the fourth they replay a graph on the
    stand-in, with one connection, and rank 2 sleeps before each replay. In the fifth they are on two nodes
    whose agents send sums.
    """
    report = analyze(Path(__file__).parent / f"format-{version}")
    assert (report["state"], report["notes"]) == ("stopped" if version == 4 else "failed", [])
    assert {(kind, *ranks) for kind, ranks, _ in verdict(report)} >= {("straggler", 2), ("hang", 1)}


def test_a_downsampled_recording_still_opens():
    """Eighteen simulated ranks, of which rank 13 collects. It has every kind of downsampled record."""
    report = analyze(Path(__file__).parent / "format-2-excerpts")
    assert (report["state"], verdict(report)) == ("finished", [("straggler", [13], "gc")])
