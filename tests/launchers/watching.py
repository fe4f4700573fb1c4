"""What each launcher's job must show. Reports come from the recordings, which outlast the hub."""

import json
import re
from pathlib import Path
from statistics import mean

from tests.harness import ROOT, verdict, wait_for

JOBS = Path(__file__).parent / "jobs"
ENVIRONMENT = {
    "PYTHONPATH": f"{JOBS}:{ROOT / 'examples'}",
    "DS_ACCELERATOR": "cpu",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on 127.0.0.1
}
# For a script that starts its ranks itself.
NO_RANK = ("env", "-u", "RANK", "-u", "WORLD_SIZE")


def reports(job):
    """The latest of each run, by its id."""
    found = [json.loads(path.read_text()) for path in job.folder.glob("recordings/*/report.json")]
    return {report["run_id"]: report for report in found}


def wait_for_report(job, condition):
    def check():
        assert not any(process.poll() for process in job.processes), job.log
        return next(filter(condition, reports(job).values()), None)

    return wait_for(check, lambda: f"a report to change from {reports(job)}\n{job.log}")


def find_straggler(job, rank, cause, where, earlier=()):
    """Returns the first report with a cause, of a run that is not among the `earlier` ones."""
    known = {report["run_id"] for report in earlier}
    report = wait_for_report(
        job, lambda r: r["run_id"] not in known and any(f["cause"] != "unknown" for f in r["findings"])
    )
    assert verdict(report) == [("straggler", [rank], cause)], report
    assert re.fullmatch(where.replace(" in ", r":\d+ in "), report["findings"][0]["where"]), report
    assert report["ranks_reporting"] == report["world_size"]
    return report


def finish(job, culprit):
    """Ends the job, which must have learnt, named nobody else, and left nothing. Returns its results."""
    job.wait_for_log("Fix:")
    results = job.finish()
    wait_for(lambda: not job.pids(b"collexport.hub"), "the hub to end")
    (report,) = reports(job).values()
    assert report["state"] == "finished", report
    assert {tuple(finding["ranks"]) for finding in report["findings"]} <= {(culprit,)}
    assert job.said()
    assert all(re.match(rf"(cleared: .*)?rank {culprit} ", line) for line in job.said()), job.log
    assert_has_learnt(results[-1])
    return results


def assert_has_learnt(result):
    assert mean(result["losses"][-3:]) < mean(result["losses"][:3]), result
