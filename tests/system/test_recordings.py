"""What is left of real jobs."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from collexport.recording import records
from collexport.report import moment_of
from tests.analysing import analyze, command
from tests.harness import TRAIN, clean_environment, verdict, wait_for
from tests.system.stuck import END, PRELUDE, only_finding

pytestmark = pytest.mark.job


def folder_of(job):
    job.wait_for_log("this run is recorded in ")
    return Path(job.log.partition("this run is recorded in ")[2].splitlines()[0])


@pytest.mark.parallel
@pytest.mark.smoke
def test_a_hang_that_ended_in_sigkill_of_everything(start):
    job = start(
        f"""{PRELUDE}
        steps(5)
        if rank == 2:
            time.sleep(1000)
        {END}""",
        hang_after_seconds=2,
    )
    live, folder = only_finding(job, "hang", [2]), folder_of(job)
    wait_for(lambda: '"hung"' in (folder / "report.json").read_text(), "the report on disk")
    os.kill(job.hub_pid(), signal.SIGKILL)
    job.kill()

    source = "import sys; from collexport.cli.main import main; main(['analyze', '--json']); "
    source += "assert 'torch' not in sys.modules"
    environment = clean_environment() | {"COLLEXPORT_RECORDING_DIR": str(folder.parent)}
    report = json.loads(subprocess.check_output([sys.executable, "-c", source], env=environment))
    (finding,) = report["findings"]
    assert report["state"] == "hung"
    assert all(finding[name] == live[name] for name in ("id", "since", "kind", "ranks", "cause", "where"))
    assert finding["evidence"]["stacks"] == live["evidence"]["stacks"]


def test_a_slow_job_while_it_runs_and_after_it_has_finished(start, monkeypatch):
    job = start(TRAIN, "--fault", "hoard")
    live, folder = job.wait_for_status(lambda report: report["findings"]), folder_of(job)
    monkeypatch.setenv("COLLEXPORT_RECORDING_DIR", str(folder.parent))
    wait_for(lambda: '"degraded"' in (folder / "report.json").read_text(), "the report on disk")
    for host, has_notes in ((os.uname().nodename, False), ("login-node", True)):
        monkeypatch.setattr("socket.gethostname", lambda host=host: host)
        code, out, _ = command("status", "--json")
        assert (code, verdict(json.loads(out)), bool(json.loads(out)["notes"])) == (
            1,
            verdict(live),
            has_notes,
        )
    assert verdict(analyze(folder)) == verdict(live)

    job.finish()
    wait_for(lambda: not job.pids(), "the hub to end")
    last = json.loads((folder / "report.json").read_text())
    assert (last["state"], verdict(last)) == ("finished", verdict(live))
    assert analyze(folder) == last


@pytest.mark.parallel
def test_what_the_hub_has_shown_reaches_the_disk_without_being_closed(start):
    job = start(f"{PRELUDE}\n        steps(7)\n{END}")
    live = job.wait_for_status(lambda report: [rank["collectives"] for rank in report["ranks"]] == [8] * 4)

    def last_verdict():
        with open(folder_of(job) / "events-000000.gz", "rb") as file:
            times = [record.now for record in records.read(file) if isinstance(record, records.Tick)]
        return max(times).timestamp()

    shown = moment_of(live["generated_at"]).timestamp()
    wait_for(lambda: last_verdict() > shown + 1, "that verdict on disk")
    os.kill(job.hub_pid(), signal.SIGKILL)
    job.kill()
    report = analyze(folder_of(job))
    assert (report["state"], report["ranks"]) == ("unknown", live["ranks"])


@pytest.mark.parallel
def test_a_folder_that_cannot_be_written_costs_one_warning(start):
    job = start(f"{PRELUDE}{END}", recording_dir="/dev/null/runs")
    job.wait_for_log("cannot be recorded")
    job.finish()
    (said,) = job.said()
    assert "COLLEXPORT_RECORDING_DIR" in said


@pytest.mark.parallel
def test_an_empty_setting_records_nothing(start, tmp_path):
    job = start(f"{PRELUDE}{END}", recording_dir="", env={"XDG_STATE_HOME": str(tmp_path / "state")})
    job.finish()
    assert "recorded" not in job.log
    assert not (tmp_path / "state").exists()
