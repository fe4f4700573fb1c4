"""Real jobs on `collexport serve`, directly and over HTTPS behind nginx."""

import signal
import subprocess
import sys

import pytest

from tests.harness import PATIENCE_SECONDS, RUN, free_port, get, get_json, verdict, wait_for
from tests.hub.endpoint import Endpoint
from tests.system.test_hub_lifetime import JOB as CRASHING

pytestmark = pytest.mark.job

JOB = """
    import sys, time, torch, torch.distributed as dist, collexport
    from pathlib import Path
    collexport.enable()
    dist.init_process_group("gloo")
    rank, stop = dist.get_rank(), torch.zeros(1)
    while not stop.item():
        time.sleep(0.1 if str(rank) in sys.argv else 0.02)
        while rank == 1 and Path("hang").exists():
            time.sleep(0.1)
        dist.all_reduce(stop.fill_(Path("stop").exists()))
    dist.destroy_process_group()
"""
NGINX = """
    daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
    http {{
        access_log off; client_body_temp_path .; proxy_temp_path .;
        fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
        upstream hub {{ server {hub}; keepalive 1; keepalive_requests 3; }}
        server {{
            listen 127.0.0.1:{port} ssl; ssl_certificate cert.pem; ssl_certificate_key key.pem;
            keepalive_requests 5; client_max_body_size 128m;
            location /plain/ {{ proxy_pass http://{hub}/; }}
            location /pooled/ {{
                proxy_pass http://hub/; proxy_http_version 1.1; proxy_set_header Connection "";
            }}
        }}
    }}
"""


class Hub:
    PROGRAM = ("-m", "collexport")

    def __init__(self, serve, **settings):
        self.address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{self.address}"
        self._serve, self._env = serve, {f"COLLEXPORT_{name.upper()}": v for name, v in settings.items()}
        self.start()

    def start(self):
        command = [sys.executable, *self.PROGRAM, "serve", "--listen", self.address]
        self.process = self._serve(*command, env=self._env)
        wait_for(lambda: get(f"{self.url}/healthz"), "the hub")

    def stop(self):
        self.process.terminate()
        assert self.process.wait(PATIENCE_SECONDS) == 0

    def reports(self):
        runs = get_json(f"{self.url}/jobs")["jobs"]
        return [get_json(f"{self.url}/status?job={run['run_id']}") for run in runs]

    def wait_for(self, *states):
        """Returns the reports, once the runs have these states."""

        def check():
            reports = self.reports()
            return sorted(report["state"] for report in reports) == sorted(states) and reports

        return wait_for(check, lambda: f"{states} in {self.reports()}")

    def findings(self):
        return {
            line for line in get(f"{self.url}/metrics").splitlines() if line.startswith("collexport_finding{")
        }


class ImpatientHub(Hub):
    """It tells the webhook of a silent job after 8 s, and not after a minute."""

    PROGRAM = (
        "-c",
        "import runpy; from collexport.export import notices; notices.SILENT_SECONDS = 8; "
        "runpy.run_module('collexport', run_name='__main__')",
    )


@pytest.fixture
def nginx(serve, program, tmp_path):
    """Starts it in front of a hub. Returns its process, its URL, and the variables for trusting it."""
    path, port = program("/usr/sbin/nginx", "Debian has it as nginx-light"), free_port()
    key = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
    name = "-subj /CN=hub -addext subjectAltName=IP:127.0.0.1"
    openssl = program("openssl", "Debian has it")
    subprocess.run([openssl, *key.split(), *name.split()], cwd=tmp_path, check=True, capture_output=True)

    def nginx(hub):
        (tmp_path / "nginx.conf").write_text(NGINX.format(hub=hub.address, port=port))
        process = serve(path, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr")
        wait_for(lambda: (tmp_path / "nginx.pid").exists(), "nginx")
        return process, f"https://127.0.0.1:{port}", {"SSL_CERT_FILE": str(tmp_path / "cert.pem")}

    return nginx


def test_two_jobs_of_one_name_keep_their_ranks_verdicts_and_labels_through_a_restart(start, serve):
    with Endpoint() as endpoint:
        hub = Hub(serve, webhook=endpoint.url)
        # Both name their store alike, as jobs in two containers do.
        source = JOB.replace('"gloo"', '"gloo", store=store, rank=int(os.environ["RANK"]), world_size=2')
        source = source.replace(
            "collexport.enable()", "import os; collexport.enable(); store = dist.FileStore('s', 2)"
        )
        jobs = [start(source, slow, ranks=2, hub=hub.url) for slow in (0, 1)]
        expected = {((slow,), tuple(p.pid for p in job.processes)) for slow, job in enumerate(jobs)}

        def seen():
            reports = hub.wait_for("degraded", "degraded")
            return {
                (tuple(f["ranks"]), tuple(r["pid"] for r in j["ranks"]))
                for j in reports
                for f in j["findings"]
            }

        def labels():
            return {(line.split('rank="')[1][0], line.split('training_job="')[1]) for line in hub.findings()}

        assert seen() == expected
        before = labels()
        wait_for(lambda: {tuple(post["ranks"]) for post in endpoint.posts} == {(0,), (1,)}, "the webhook")
        hub.stop()
        for job in jobs:
            job.wait_for_log("takes no events")
        hub.start()
        assert (seen(), labels()) == (expected, before)
        for job in jobs:
            job.finish()
        hub.wait_for("finished", "finished")
        assert {post["kind"] for post in endpoint.posts} == {"straggler"}


def test_a_restarted_hub_finds_no_hang_in_its_own_absence_but_one_that_began_before_it(start, serve):
    with Endpoint() as endpoint:
        hub = Hub(serve, webhook=endpoint.url)
        job = start(JOB, ranks=2, hub=hub.url, hang_after_seconds=1, min_lost_fraction=0.9)
        hub.wait_for("healthy")
        hub.process.kill()
        job.wait_for_log("takes no events")
        hub.start()
        hub.wait_for("healthy")
        assert endpoint.posts == []

        job.tell("hang")
        hub.wait_for("hung")
        hub.stop()
        hub.start()
        (report,) = hub.wait_for("hung")
        assert verdict(report) == [("hang", [1], "blocked")]


def test_a_frozen_job_is_silent_and_a_killed_one_has_failed(start, serve):
    hub = Hub(serve)
    job = start(JOB, ranks=2, hub=hub.url, min_lost_fraction=0.9, webhook="http://127.0.0.1:9/mine")
    hub.wait_for("healthy")
    assert [line for line in job.said() if "WEBHOOK is not used" in line] == job.said() != []
    for process in job.processes:
        process.send_signal(signal.SIGSTOP)
    hub.wait_for("unknown")
    wait_for(lambda: get_json(f"{hub.url}/jobs")["jobs"][0]["silence_seconds"] > 5, "the silence to show")
    for process in job.processes:
        process.kill()
    (report,) = hub.wait_for("failed")
    assert report["findings"] == []


@pytest.mark.parametrize("path", ["plain", "pooled"])
def test_behind_a_proxy_only_the_death_of_a_rank_is_one(start, serve, nginx, tmp_path, path):
    with Endpoint() as endpoint:
        hub = Hub(serve, token="secret", webhook=endpoint.url)
        proxy, url, env = nginx(hub)
        job = start(JOB, ranks=2, hub=f"{url}/{path}", token="secret", env=env, min_lost_fraction=0.9)
        (report,) = hub.wait_for("healthy")
        proxy.kill()
        hub.wait_for("unknown")
        nginx(hub)
        hub.wait_for("healthy")
        assert endpoint.posts == []

        job.processes[1].kill()
        (last,) = hub.wait_for("failed")
        assert (last["run_id"], verdict(last)) == (report["run_id"], [("rank_lost", [1], "unknown")])
        hub.stop()
        assert "Traceback" not in (tmp_path / "server-0.log").read_text()


@pytest.mark.parallel
def test_a_job_that_a_dead_proxy_has_cut_off_reaches_the_webhook_as_silent(start, serve, nginx):
    with Endpoint() as endpoint:
        hub = ImpatientHub(serve, token="secret", webhook=endpoint.url)
        proxy, url, env = nginx(hub)
        job = start(JOB, ranks=2, hub=f"{url}/plain", token="secret", env=env, min_lost_fraction=0.9)
        hub.wait_for("healthy")
        proxy.kill()
        (post,) = wait_for(lambda: endpoint.posts, "the webhook")
        assert (post["kind"], post["state"], post["ranks"]) == ("job_silent", "unknown", [])
        job.finish()


def test_behind_a_proxy_a_preempted_job_is_stopped_and_run_follows_it(start, serve, nginx):
    hub = Hub(serve, token="secret")
    _, url, env = nginx(hub)
    job = start(JOB, 1, ranks=2, torchrun=[], wrapper=RUN, hub=f"{url}/plain", token="secret", env=env)
    job.wait_for_log("costs this job")
    job.processes[0].terminate()
    hub.wait_for("stopped")
    job.wait()
    assert (hub.findings(), job.log.count(": stopped, ")) == (set(), 1)


@pytest.mark.parallel
def test_ranks_that_do_not_trust_the_proxy_or_have_no_token_are_told_so(start, serve, nginx):
    hub = Hub(serve)
    _, url, env = nginx(hub)
    start(JOB, ranks=1, hub=f"{url}/plain").wait_for_log("CERTIFICATE_VERIFY_FAILED")
    start(JOB, ranks=1, hub=f"{url}/plain", env=env).wait_for_log("behind a proxy need a token")
    assert hub.reports() == []


def test_an_elastic_restart_is_the_next_attempt_and_keeps_the_failure_in_view(start, serve):
    hub = Hub(serve)
    job = start(CRASHING, ranks=2, torchrun=["--max-restarts=1"], hub=hub.url, window_seconds=10)
    first = job.wait_for_status(lambda report: report["ranks_reporting"] == 2)
    job.tell("crash")
    told = f"Attempt 0 (run {first['run_id']}) failed: rank 1 "
    job.wait_for_log(f"the job has been restarted. {told}")
    failed, latest = get_json(f"{hub.url}/jobs")["jobs"]
    assert (failed["attempt"], failed["state"], latest["attempt"]) == (0, "failed", 1)
    wait_for(lambda: told in get(f"{hub.url}/status?job={latest['run_id']}"), "the note")
