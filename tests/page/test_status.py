"""`status --watch`, `status --list`, and the read token."""

import http.server
import io
import json
import os
import pty
import re
import select
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
from rich.console import Console

from collexport.analysis.steps.messages import step_time
from collexport.cli import hub_client, watch
from collexport.cli.hub_client import HubClient, HubUnreachable, Unauthorized
from collexport.export import text
from collexport.export.terminal import Screen
from collexport.recording.recorder import Archive
from collexport.report import GroupTraffic
from tests.analysing import command
from tests.harness import PATIENCE_SECONDS, clean_environment, free_port, wait_for
from tests.hub.feeding import leaving
from tests.page.simulated_hub import NASTY, NASTY_AS_TEXT, hangs, training, with_nasty_names
from tests.simulation import loops
from tests.simulation.faults import collects, during

REDIRECT = b"HTTP/1.0 302 Found\r\nLocation: /other\r\n\r\n"


@pytest.fixture(autouse=True)
def runs(monkeypatch, tmp_path):
    """The recording folder. Nothing listens at the address that `status` tries by itself."""
    for name in ("HUB", "READ_TOKEN"):
        monkeypatch.delenv(f"COLLEXPORT_{name}", raising=False)
    monkeypatch.setenv("COLLEXPORT_LISTEN", f"127.0.0.1:{free_port()}")
    monkeypatch.setenv("COLLEXPORT_RECORDING_DIR", str(tmp_path / "runs"))
    return Archive(tmp_path / "runs", 10**8, "")


@pytest.fixture
def between_polls(monkeypatch):
    """Each of these happens in place of one of the watch's sleeps. After them, its patience is over."""

    def between_polls(*events):
        pending, clock = list(events), [0.0]

        def sleep(seconds):
            clock[0] += seconds if pending else watch.GIVE_UP_SECONDS
            assert clock[0] < 3 * watch.GIVE_UP_SECONDS, "the watch does not end"
            if pending:
                pending.pop(0)()

        monkeypatch.setattr(watch, "time", SimpleNamespace(sleep=sleep, monotonic=lambda: clock[0]))

    return between_polls


@contextmanager
def foreign_server(location=None):
    """A server that notes the credentials it is shown, and redirects or refuses."""
    shown = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            shown.append(self.headers["Authorization"])
            self.send_response_only(302 if location else 401)
            self.send_header("Location", location or "")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", shown
        finally:
            server.shutdown()


@contextmanager
def raw_server(*answers, tls=None):
    """A server that gives each request the next of these answers, byte for byte, and notes its token."""
    shown, pending = [], list(answers)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            shown.append(self.headers["Authorization"])
            self.wfile.write(pending.pop(0))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}", shown
        finally:
            server.shutdown()


def published(hub, state):
    paths = [job.recorder.path / "report.json" for job in hub.jobs.all]
    wait_for(lambda: all(p.exists() and json.loads(p.read_text())["state"] == state for p in paths), state)


def states(out):
    return [json.loads(line)["state"] for line in out.splitlines()]


def screen(hub, job, width):
    client, console = HubClient(hub.url, None), Console(file=io.StringIO(), width=width)
    page = client.page_data(job.run_id)
    console.print(Screen(client.report(job.run_id), page.heat, page.warning))
    return console.file.getvalue()


def test_a_pipe_gets_one_report_for_each_verdict_until_the_job_ends(hub, between_polls):
    hub.add(training(during(lambda seconds: seconds > 15, collects())), alter=leaving("finished", 35))
    hub.run(10)
    between_polls(*(lambda seconds=seconds: hub.run(seconds) for seconds in (1, 19, 1, 10)))
    code, out, errors = command("status", hub.url, "--watch", "--json")
    assert (code, states(out), errors) == (1, ["healthy", "degraded", "finished"], [])
    code, out, _ = command("status", hub.url, "--watch", "--fail-on", "hang")
    assert (code, "rank 2 (node-1) costs" in out, "\x1b" in out) == (0, True, False)


def test_a_watch_whose_hub_goes_says_so_and_cannot_tell(hub, between_polls):
    hub.add(training())
    hub.run(10)
    between_polls(hub.stop)
    code, out, (error,) = command("status", hub.url, "--watch", "--json")
    assert (code, states(out)) == (2, ["healthy", "unknown"])
    assert "Stale for 1 s: the hub does not answer" in error


def test_a_watch_gets_the_end_from_the_recording_if_the_hub_is_quicker(start_hub, runs, between_polls):
    hub = start_hub(archive=runs)
    hub.add(training(), alter=leaving("finished", 15))
    hub.run(10)
    between_polls(lambda: (hub.run(10), published(hub, "finished"), hub.stop()))
    code, out, errors = command("status", hub.url, "--watch", "--json")
    assert (code, states(out), errors) == (0, ["healthy", "finished"], [])


@pytest.mark.parametrize(("host", "followed"), [("host", True), ("elsewhere", False)])
def test_a_watch_follows_its_job_and_no_namesake_to_a_restarted_hub(start_hub, between_polls, host, followed):
    def restart():
        hub.stop()
        again, leave = start_hub(port=hub.port), leaving("finished", 5)
        again.add(training(), alter=lambda b: leave(replace(b, source=replace(b.source, host=host))))
        again.run(10)

    hub = start_hub()
    hub.add(training())
    hub.run(10)
    between_polls(restart)
    assert states(command("status", hub.url, "--watch", "--json")[1]) == [
        "healthy",
        "finished" if followed else "unknown",
    ]


@pytest.mark.job
def test_a_terminal_gets_the_picture_and_its_cursor_back(hub):
    hub.add(training(collects()), NASTY, alter=with_nasty_names)
    hub.run(20)
    ours, theirs = pty.openpty()
    environment, seen = clean_environment() | {"TERM": "xterm-256color", "COLUMNS": "250"}, bytearray()
    arguments = [sys.executable, "-m", "collexport", "status", hub.url, "--watch"]
    process = subprocess.Popen(arguments, stdin=theirs, stdout=theirs, stderr=theirs, env=environment)

    def shows(words):
        while select.select([ours], [], [], 0)[0]:
            seen.extend(os.read(ours, 65536))
        return words.encode() in seen

    try:
        wait_for(lambda: shows("not known"), lambda: seen)
        assert shows(f"rank 2 ({NASTY_AS_TEXT}) costs this job")
        hub.stop()
        wait_for(lambda: shows("Stale for") and shows("last seen: DEGRADED"), lambda: seen)
        process.send_signal(signal.SIGINT)
        wait_for(lambda: shows("\x1b[?25h") and process.poll() is not None, lambda: seen)
        assert (process.returncode, shows("Traceback"), shows("\x1b[2J")) == (130, False, False)
    finally:
        process.kill()
        process.wait(PATIENCE_SECONDS)
        os.close(ours)
        os.close(theirs)


@pytest.mark.parametrize("width", [30, 80, 200])
def test_the_heat_map_needs_no_colours_and_fits(hub, width):
    hub.add(training(during(lambda seconds: seconds > 15, collects(37, 1, 2)), 30, 1), size=64)
    hub.run(30)
    lines = screen(hub, hub.jobs.all[0], width).splitlines()
    assert max(map(len, lines)) <= width
    hot = [line for line in lines if re.search("[▃▄▆▇]{2}", line)]
    assert [line[:7] for line in hot] == ["rank 37", "32-39  "]
    assert re.search("·+.*[▃▄▆▇]", hot[0])


def test_status_and_its_watch_show_the_steps_their_split_and_the_traffic(hub):
    hub.add(loops.training(loops.all_spend("gc", 0.05), seconds=15), alter=with_nasty_names)
    hub.run(10)
    for shown in (command("status", hub.url)[1], screen(hub, hub.jobs.all[0], 200)):
        assert re.search(
            r"^steps: 6\d so far; the latest took 15\d ms each, and the best 15\d ms$", shown, re.M
        )
        assert re.search(r"^  .*3\d% garbage collection", shown, re.M)
        assert re.search(rf"^  {re.escape(NASTY_AS_TEXT)} +ALLREDUCE +8.19 kB +[\d.]+ MB/s$", shown, re.M)


@pytest.mark.parametrize(
    ("number", "as_time", "as_size"),
    [
        (0, "0 ms", "0 B"),
        (0.00412, "4.12 ms", "0.00412 B"),
        (0.9996, "1 s", "1 B"),
        (12.44, "12.4 s", "12.4 B"),
        (999.6, "1000 s", "1 kB"),
    ],
)
def test_figures_have_three_digits_and_take_the_next_unit_when_they_round_up(number, as_time, as_size):
    assert (step_time(number), text.size(number)) == (as_time, as_size)


def test_long_traffic_is_cut_and_an_unknown_bandwidth_is_no_number():
    rows = [GroupTraffic(group="dp", operation="SEND", bytes_per_step=2.1e9, bus_bytes_per_second=None)] * 11
    *_, last, more = text.traffic_lines(rows)
    assert (last.split(), more) == (["dp", "SEND", "2.1", "GB", "not", "known"], "  and 3 more")


def test_the_names_in_a_stack_stay_text_in_a_terminal(hub):
    hub.add(training(hangs()), NASTY, alter=with_nasty_names)
    hub.run(80)
    shown = screen(hub, hub.jobs.all[0], 500)
    assert f"  train.py:60 in {NASTY_AS_TEXT}" in shown
    assert "\x1b" not in shown
    assert re.search("^rank 2 .*·x+ +hang", shown, re.MULTILINE)


def test_the_list_has_the_worst_first_from_a_hub_and_from_the_folder(start_hub, runs):
    assert command("status", "--list") == (0, "no job is running.\n", [])
    hub = start_hub(archive=runs)
    hub.add(training(), "fine")
    hub.add(training(collects()), NASTY)
    hub.run(20)
    wait_for(lambda: "healthy" in (out := command("status", "--list")[1]) and "degraded" in out, "the folder")
    for source in ([hub.url], []):
        code, out, _ = command("status", *source, "--list")
        _, first, second = out.splitlines()
        assert (code, first.startswith(NASTY_AS_TEXT), second.split()[0]) == (0, True, "fine")
        listed = json.loads(command("status", *source, "--list", "--json", "--job", "fine")[1])
        assert [(job["job"], job["state"]) for job in listed["jobs"]] == [("fine", "healthy")]


@pytest.mark.parametrize("mode", [[], ["--list"], ["--watch"]])
def test_a_hub_that_wants_a_token(start_hub, monkeypatch, mode):
    hub = start_hub(read_token="secret")
    hub.add(training(), alter=leaving("finished", 5))
    hub.run(10)
    for token, problem in [("", "wants a token"), ("wrong", "has refused the token")]:
        monkeypatch.setenv("COLLEXPORT_READ_TOKEN", token)
        code, _, (error,) = command("status", hub.url, *mode)
        assert (code, problem in error, "COLLEXPORT_READ_TOKEN" in error) == (2, True, True)
    monkeypatch.setenv("COLLEXPORT_READ_TOKEN", "secret")
    assert command("status", hub.url, *mode)[0] == 0


def test_the_token_follows_no_redirect(monkeypatch):
    monkeypatch.setenv("COLLEXPORT_READ_TOKEN", "secret")
    with foreign_server() as (elsewhere, shown_there), foreign_server(f"{elsewhere}/status") as (url, shown):
        code, _, (error,) = command("status", url)
    assert (code, shown, shown_there) == (2, ["Bearer secret"], [None])
    assert f"redirects to {elsewhere}" in error


def test_the_token_follows_no_redirect_on_the_same_server(monkeypatch):
    monkeypatch.setenv("COLLEXPORT_READ_TOKEN", "secret")
    with raw_server(REDIRECT, b"HTTP/1.0 401 Unauthorized\r\n\r\n") as (url, shown):
        code, _, (error,) = command("status", url)
    assert (code, shown, f"redirects to {url}/other" in error) == (2, ["Bearer secret", None], True)


@pytest.mark.parametrize(
    ("answers", "words"),
    [
        ([b""], "no hub answers"),
        ([b"HTTP/1.0 502 Bad Gateway\r\n\r\n"], "(Bad Gateway)"),
        ([b"SSH-2.0-OpenSSH\r\n\r\n"], "is no collexport hub"),
        ([REDIRECT] * 11, "is no collexport hub"),
    ],
)
def test_a_bad_answer_gives_one_line(answers, words):
    with raw_server(*answers) as (url, _):
        code, _, (error,) = command("status", url)
    assert (code, words in error) == (2, True), error


def test_a_silent_hub_times_out():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(HubUnreachable, match="timed out"):
        HubClient(f"127.0.0.1:{silent.getsockname()[1]}", None, seconds=0.1).report(None)


def test_proxy_variables_are_ignored(monkeypatch):
    with foreign_server() as (proxy, shown_to_proxy), foreign_server() as (url, shown):
        for name in ("http_proxy", "all_proxy", "no_proxy", "NO_PROXY"):
            monkeypatch.setenv(name, "" if name.lower() == "no_proxy" else proxy)
        command("status", url)
    assert (shown, shown_to_proxy) == ([None], [])


@pytest.mark.parametrize("is_trusted", [False, True])
def test_a_certificate_is_checked_against_ssl_cert_file(program, monkeypatch, tmp_path, is_trusted):
    key = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
    name = "-subj /CN=hub -addext subjectAltName=IP:127.0.0.1"
    openssl = program("openssl", "Debian has it")
    subprocess.run([openssl, *key.split(), *name.split()], cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    if is_trusted:
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
    hub_client._tls_context.cache_clear()
    with raw_server(b"HTTP/1.0 401 Unauthorized\r\n\r\n", tls=tls) as (url, _):
        redirect = f"HTTP/1.0 302 Found\r\nLocation: {url}/status\r\n\r\n".encode()
        with raw_server(redirect) as (plain_url, _):
            _, _, (error,) = command("status", plain_url)
    assert ("wants a token" if is_trusted else "CERTIFICATE_VERIFY_FAILED") in error


def test_plain_http_needs_no_tls_settings(monkeypatch, tmp_path):
    for name in ("SSL_CERT_FILE", "SSLKEYLOGFILE"):
        monkeypatch.setenv(name, str(tmp_path / "absent" / "file"))
    hub_client._tls_context.cache_clear()
    with foreign_server() as (url, _):
        _, _, (error,) = command("status", url)
    assert "wants a token" in error


def test_the_token_goes_to_the_hub_of_our_own_run_and_not_to_that_of_a_copy(
    start_hub, runs, monkeypatch, tmp_path
):
    monkeypatch.setenv("COLLEXPORT_READ_TOKEN", "secret")
    hub = start_hub(read_token="secret", archive=runs)
    hub.add(training())
    hub.run(10)
    published(hub, "healthy")
    assert json.loads(command("status", "--json")[1])["notes"] == []

    copy = tmp_path / "copies" / "run"
    shutil.copytree(hub.jobs.all[0].recorder.path, copy, ignore=shutil.ignore_patterns("*.new"))
    monkeypatch.setenv("COLLEXPORT_RECORDING_DIR", str(copy.parent))
    with foreign_server() as (url, shown):
        manifest = json.loads((copy / "run.json").read_text())
        # With no host of ours in it, the run is taken to go on for as long as its report is fresh.
        manifest |= {"host": "elsewhere", "url": url.replace("127.0.0.1", "localhost")}
        (copy / "run.json").write_text(json.dumps(manifest))
        code, out, _ = command("status")
    assert (code, shown, f"from {copy}" in out) == (0, [None], True)


def test_a_failure_to_get_the_heat_map_is_not_hidden():
    with raw_server(b"HTTP/1.0 401 Unauthorized\r\n\r\n") as (url, _), pytest.raises(Unauthorized):
        HubClient(url, None).page_data("7f3a9c1e")
