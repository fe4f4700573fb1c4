"""Real jobs, a real Prometheus and a real Alertmanager."""

import http.server
import json
import re
import subprocess
import sys
import threading
import time
from signal import SIGKILL, SIGSTOP, SIGTERM

import pytest
import yaml

from collexport.export.notices import SILENT_SECONDS
from dashboards.alerts import KEEP_FIRING_FOR
from tests.fork_server import TRAINING
from tests.harness import ROOT, TRAIN, free_port, get, get_json, wait_for
from tests.operations.monitoring import RULES, Prometheus, panels

pytestmark = pytest.mark.job

ON_TWO_NODES = f"""
    import os, runpy
    os.environ["COLLEXPORT_NODE"] = "node-a" if int(os.environ["RANK"]) < 2 else "node-b"
    runpy.run_path({str(TRAIN)!r}, run_name="__main__")
"""
SUMS = """
    import os, time, torch, torch.distributed as dist, collexport
    collexport.enable()
    dist.init_process_group("gloo")
    done = torch.zeros(1)
    while not done.item():
        time.sleep(0.1)
        dist.all_reduce(done.fill_(os.path.exists("stop")))
    dist.destroy_process_group()
"""


@pytest.fixture
def webhook():
    """Its URL, and the alerts that it has been sent."""
    alerts = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            alerts.extend(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["alerts"])
            self.send_response(200)
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}", alerts
        server.shutdown()


@pytest.fixture
def alertmanager(serve, program, tmp_path, webhook):
    """The address of one with the compose file's routing, only quicker, that calls the webhook."""
    config = yaml.safe_load((ROOT / "docker" / "alertmanager.yml").read_text())
    config["route"] |= {"group_wait": "0s", "group_interval": "1s"}
    config["receivers"][0]["webhook_configs"] = [{"url": webhook[0]}]
    (tmp_path / "alertmanager.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    serve(
        program("prometheus-alertmanager", "apt install prometheus-alertmanager"),
        *("--config.file=alertmanager.yml", "--storage.path=alertmanager"),
        *(f"--web.listen-address={address}", "--cluster.listen-address="),
    )
    wait_for(lambda: get(f"http://{address}/-/ready"), "Alertmanager")
    return address


def test_a_gc_straggler_is_paged_for_shown_on_the_dashboard_and_resolved(
    start, serve, program, tmp_path, alertmanager, webhook
):
    (targets := tmp_path / "targets").mkdir()
    (tmp_path / "alerts.yml").write_text(RULES.read_text().replace(f"for: {KEEP_FIRING_FOR}", "for: 1s"))
    prometheus = Prometheus(
        *(serve, program, tmp_path),
        rule_files=["alerts.yml"],
        alerting={"alertmanagers": [{"static_configs": [{"targets": [alertmanager]}]}]},
        scrape_configs=[{"job_name": "collexport", "file_sd_configs": [{"files": [targets / "*.json"]}]}],
    )
    began, received = int(time.time()), webhook[1]
    settings = {"job": "llama", "file_sd_dir": targets, "window_seconds": 20}
    job = start(ON_TWO_NODES, "--fault", "hoard", "--culprit", 3, preload=TRAINING, **settings)

    alert = wait_for(lambda: received, lambda: f"an alert\n{job.log}")[0]
    culprit = {"training_job": "llama", "rank": "3", "node": "node-b", "cause": "gc"}
    assert alert["status"] == "firing"
    assert (culprit | {"alertname": "CollexportGcStraggler"}).items() <= alert["labels"].items()
    assert re.match(
        r"Garbage collection on rank 3 \(node-b\) costs llama \d", alert["annotations"]["summary"]
    )
    assert "rank 3 (node-b)" in get(alert["annotations"]["page"])
    assert "planned_gc" in get(alert["annotations"]["runbook_url"])

    def whole_dashboard():
        shown = prometheus.dashboard("llama", began, int(time.time()), step=1)
        empty[:] = [title for title, queries in shown.items() if not all(queries)]
        return not empty and shown

    empty = []
    shown = wait_for(whole_dashboard, lambda: f"data in {empty}")
    assert prometheus.choices(job="llama") == {"job": ["llama"], "hub": [alert["labels"]["instance"]]}
    assert [series["state"] for series in shown["Verdict on $job"][0]] == ["degraded"]
    assert [series["headline"] for series in shown["Who and why"][0]] == ["rank 3 (node-b): gc"]
    ((row,),) = shown["What to do, in all jobs"]
    assert (culprit | {"why": "gc", "ranks": "1"}).items() <= row.items()
    for panel in panels():
        for target, (series, *_) in zip(panel["targets"], shown[panel["title"]], strict=True):
            assert set(re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))) <= series.keys(), panel[
                "title"
            ]

    promtool = [program("promtool", "apt install prometheus"), "check", "metrics"]
    checked = subprocess.run(promtool, input=get(f"{job.url}/metrics"), capture_output=True, text=True)
    assert (checked.returncode, checked.stdout, checked.stderr) == (0, "", "")

    job.tell("cure")
    wait_for(lambda: received[-1]["status"] == "resolved", "the alert's resolution")
    job.finish()
    wait_for(lambda: not prometheus.ask("targets")["activeTargets"], "Prometheus to forget the job")
    assert all(each["labels"] == alert["labels"] for each in received)
    assert received[-1]["status"] == "resolved"


def test_a_shared_hub_pages_for_a_dead_rank_and_a_frozen_job_but_not_for_an_end_or_a_preemption(
    start, serve, program, tmp_path
):
    address = f"127.0.0.1:{free_port()}"
    serve(sys.executable, "-m", "collexport", "serve", "--listen", address)
    (tmp_path / "alerts.yml").write_text(RULES.read_text().replace(f"> {SILENT_SECONDS}\n", "> 10\n"))
    prometheus = Prometheus(
        *(serve, program, tmp_path),
        rule_files=["alerts.yml"],
        scrape_configs=[{"job_name": "collexport", "static_configs": [{"targets": [address]}]}],
    )
    names = ["finishes", "preempted", "crashes", "freezes"]
    jobs = {name: start(SUMS, ranks=2, hub=f"http://{address}", job=name, node="node-a") for name in names}

    def is_moving(name):
        report = get_json(f"http://{address}/status?job={name}")
        return report and sum(rank["collectives"] > 5 for rank in report["ranks"]) == 2

    wait_for(lambda: all(map(is_moving, names)), "the jobs to run")
    jobs["finishes"].finish()
    for process in jobs["preempted"].processes:
        process.send_signal(SIGTERM)
    jobs["crashes"].processes[1].send_signal(SIGKILL)
    jobs["preempted"].wait()
    jobs["crashes"].wait()
    for process in jobs["freezes"].processes:
        process.send_signal(SIGSTOP)

    # It was heard last, so by then the others have been silent for longer.
    wait_for(
        lambda: prometheus.now('ALERTS{alertstate="firing", training_job="freezes"}'),
        "the frozen job's alert",
    )
    ever = prometheus.now('count_over_time(ALERTS{alertstate="firing"}[1h])')
    assert {(alert["training_job"], alert["alertname"], alert.get("rank")) for alert in ever} == {
        ("crashes", "CollexportRankLost", "1"),
        ("freezes", "CollexportJobSilent", None),
    }
