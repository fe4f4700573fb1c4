"""`collexport nodes`, and the same table on a shared hub's page."""

import json
import re
import shutil
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import count
from pathlib import Path

import httpx
import pytest

from collexport.cli.main import main
from collexport.recording.recorder import Archive, Recorder
from collexport.report import Finding, RankInfo, Report, timestamp
from tests.harness import wait_for
from tests.page.simulated_hub import NASTY, SimulatedHub, training
from tests.simulation.faults import spends
from tests.simulation.probes import job_info

NODES = ("a", "a", "b", "b", "c", "c")
_numbers = count()


def ago(**how_long):
    return timestamp(datetime.now() - timedelta(**how_long))


def finding(kind="straggler", ranks=(2,), cause="cpu_starved", nodes=NODES, **evidence):
    texts = {"id": "x", "since": "", "where": None, "summary": "it was slow", "remedy": ""}
    who = {"ranks": ranks, "nodes": tuple(nodes[rank] for rank in ranks)}
    return Finding(
        kind=kind, cause=cause, lost_seconds=15, lost_fraction=0.25, evidence=evidence, **texts, **who
    )


def record(root, *findings, hours_ago=1, nodes=NODES, clears=False):
    """The findings have lasted for the run's last 400 s."""
    ranks = tuple(
        RankInfo(
            rank=rank, node=node, host="", pid=1, collectives=1, dropped=0, capture="python", timing="host"
        )
        for rank, node in enumerate(nodes)
    )
    findings = tuple(replace(each, since=ago(hours=hours_ago, seconds=400)) for each in findings)
    run_id, now = f"{next(_numbers):08x}", ago(hours=hours_ago)
    report = Report(
        run_id=run_id, generated_at=now, state="finished", summary="", ranks=ranks, findings=findings
    )
    recorder = Recorder(Archive(root, 10**8, ""), job_info(len(nodes)), run_id)
    recorder.publish(report)
    recorder.close(replace(report, findings=()) if clears else report)
    recorder.join(60)
    return recorder.path


@pytest.fixture
def nodes(capsys):
    def nodes(*arguments):
        code = main(["nodes", *map(str, arguments)])
        return code, *capsys.readouterr()

    return nodes


def records(nodes, *folders):
    code, out, _ = nodes(*folders, "--json")
    assert code == 0
    return {each["node"]: each for each in json.loads(out)["nodes"]}


def test_each_node_has_its_runs_its_faults_and_their_cost_and_the_worst_comes_first(nodes, tmp_path):
    record(tmp_path, finding(), hours_ago=3, clears=True)
    last = record(
        tmp_path, finding(cause="compute", on_device=True), finding(ranks=(0,), cause="gc"), hours_ago=2
    )
    record(tmp_path, nodes=("a", "d"))
    found = records(nodes, tmp_path)
    assert [(name, each["runs"], each["runs_to_blame"]) for name, each in found.items()] == [
        ("b", 2, 2),
        ("a", 3, 0),
        ("c", 2, 0),
        ("d", 1, 0),
    ]
    assert found["b"]["faults"] == {"no free core": 1, "slow GPU": 1}
    assert found["b"]["lost_seconds"] == pytest.approx(2 * 0.25 * 400, abs=1)
    assert last.name.endswith(found["b"]["last_blamed_run_id"])
    assert nodes(tmp_path, "--exclude") == (0, "b\n", "")
    assert re.search(
        r"^b +2 +2 +3.3 min +[\d: -]+no free core \(1\), slow GPU", nodes(tmp_path)[1], re.MULTILINE
    )


@pytest.mark.parametrize(
    ("found", "fault"),
    [
        (finding(ranks=(2, 3), cause="data_loading"), "slow node"),
        (finding("hang", (2, 3), "blocked"), "stuck node"),
        (finding("hang", (2,), "hardware", on_device=True), "failed GPU"),
        (finding("rank_lost", (2, 3), "unknown", on_device=True), None),
        (finding(ranks=(0, 1, 2, 3), cause="data_loading"), None),
        (finding("rank_lost", (2, 3), "unknown", exit_code=None), "lost node"),
        (finding("slow_transfer", (2,), "unknown"), "slow link"),
        (finding(ranks=(2, 3), cause="gc"), None),
        (finding(ranks=(2,), cause="blocked"), None),
        (finding(ranks=(2, 3), cause="compute", on_device=True, rebalancing_gain=0.1), None),
        (finding("hang", (2, 3), "compute", may_end=True), None),
        (finding("hang", (2,), "blocked"), None),
        (finding("rank_lost", (2, 3), "unknown", exit_code=1), None),
        (finding("rank_lost", (2, 3), "unknown", exception="ValueError"), None),
        (finding("mismatch", (2, 3), "unknown"), None),
        (finding("slow_transfer", (2, 4), "unknown"), None),
        (finding("bottleneck", (), "cpu_starved"), None),
    ],
)
def test_only_a_fault_that_belongs_to_a_node_counts(nodes, tmp_path, found, fault):
    record(tmp_path, found)
    faults = {name: each["faults"] for name, each in records(nodes, tmp_path).items() if each["faults"]}
    assert faults == ({"b": {fault: 1}} if fault else {})


@pytest.mark.parametrize(("days", "sound_runs", "excluded"), [(6, 2, "b"), (8, 0, ""), (1, 3, "")])
def test_a_node_is_excluded_for_a_week_or_until_it_has_proved_sound(
    nodes, tmp_path, days, sound_runs, excluded
):
    record(tmp_path, finding(), hours_ago=24 * days)
    for _ in range(sound_runs):
        record(tmp_path)
    assert nodes(tmp_path, "--exclude")[1] == f"{excluded}\n"


def test_a_nodes_name_stays_text_and_out_of_the_command_line(nodes, tmp_path):
    names = (NASTY, "--all", "gpu-7.example")
    record(tmp_path, finding(ranks=(0, 1, 2), nodes=names), nodes=names)
    assert nodes(tmp_path, "--exclude")[1] == "gpu-7.example\n"
    assert "\x1b" not in nodes(tmp_path)[1]


def test_copies_count_once_and_a_damaged_run_is_left_out_with_a_word(nodes, tmp_path):
    run = record(tmp_path / "own", finding())
    shutil.copytree(run, tmp_path / "copy")
    (record(tmp_path / "own") / "report.json").write_text("{")
    code, out, error = nodes(tmp_path / "own", tmp_path / "copy", "--json")
    assert (code, {each["runs"] for each in json.loads(out)["nodes"]}) == (0, {1})
    assert "1 of the runs cannot be read" in error


def test_a_missing_folder_is_an_error_unless_it_is_the_default(nodes, tmp_path):
    code, _, error = nodes(tmp_path / "typo")
    assert (code, "typo (No such file or directory)" in error) == (2, True)
    assert nodes("--exclude") == (0, "\n", "")


def test_the_runs_of_every_earlier_format_count(nodes):
    runs = [path.parent for path in Path(__file__).parent.glob("format-*/run.json")]
    code, out, error = nodes(*runs, "--json")
    assert (code, error, len(runs) >= 3) == (0, "", True)
    assert sum(each["runs"] for each in json.loads(out)["nodes"]) >= len(runs)


def test_a_shared_hubs_page_has_the_nodes_of_the_jobs_that_it_has_analysed(tmp_path):
    hub = SimulatedHub(archive=Archive(tmp_path, 10**8, ""))
    try:
        record(tmp_path, finding(ranks=(0,), nodes=(NASTY,)), nodes=(NASTY,))
        hub.add(training(spends("blocked", 0.1, 2, 3)), size=8)
        hub.run(30)
        wait_for(lambda: hub.jobs.all[0].recorder.is_up_to_date, "the recording")

        def section():
            return httpx.get(f"{hub.url}/?all", trust_env=False).text.partition('id="nodes"')[2]

        shown = wait_for(section, "the nodes").partition("</section>")[0]
    finally:
        hub.stop()
    assert "<td>node-1 <b>suspect</b></td><td>1</td><td>1</td>" in shown
    assert ("node-0" in shown, "<script>" in shown, "&lt;script&gt;" in shown) == (False, False, True)
