"""Who may read a job's own hub, and where it runs. The test's process stands in for rank 0."""

import os
import socket
import threading
from contextlib import contextmanager

import pytest

from collexport.hub.api import app
from collexport.hub.jobs.registry import Jobs
from collexport.hub.process import server
from collexport.network import socket_owners
from collexport.probe.transport.hub_launcher import HubProcess
from collexport.settings import Settings
from tests.analysing import command
from tests.fork_server import COLD
from tests.harness import PATIENCE_SECONDS, free_port, get, wait_for
from tests.hub.feeding import feed, with_pauses
from tests.page.simulated_hub import SimulatedHub, training

ALICE, BOB = 54321, 54322
PRIVATE = ("/", "/status", "/jobs", "/page.json?job=sim")

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")


@contextmanager
def acting_as(uid):
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)


def status_for(uid, port, path, token="", host="127.0.0.1"):
    """The HTTP status that this user gets. A socket belongs to whoever has made it."""
    with acting_as(uid):
        client = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    with client:
        client.connect((host, port))
        head = f"GET {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n\r\n"
        client.sendall(head.encode())
        return int(client.recv(12).split()[1])


@pytest.fixture
def own_hub():
    """Starts the real process, and returns its port."""
    hubs = []

    def own_hub(**settings):
        listen = f"127.0.0.1:{(port := free_port())}"
        hubs.append(HubProcess(Settings(listen=listen, recording_dir=None, **settings), "127.0.0.1"))
        wait_for(lambda: get(f"http://{listen}/healthz"), "the hub")
        return port

    yield own_hub
    for hub in hubs:
        hub.send_outcome("finished")
        wait_for(lambda hub=hub: hub.exit_message() is not None, "the hub to end")
        hub.reap_launcher()
        hub.close()


@as_root
@pytest.mark.job
def test_another_user_gets_the_metrics_and_no_report(own_hub):
    port = own_hub()
    assert [status_for(BOB, port, path) for path in PRIVATE] == [403] * 4
    assert [status_for(BOB, port, path) for path in ("/metrics", "/healthz", "/runbooks")] == [200] * 3
    assert status_for(0, port, "/status") == 200


@as_root
@pytest.mark.job
def test_a_read_token_admits_a_colleague_and_prometheus_needs_none_for_a_target_file(own_hub, tmp_path):
    port = own_hub(read_token="secret", file_sd_dir=str(tmp_path))
    assert [status_for(BOB, port, "/status", token) for token in ("", "secret")] == [401, 200]
    assert status_for(BOB, port, "/metrics") == 200


@pytest.fixture
def alices_hub():
    jobs, is_over = Jobs(shared=False), threading.Event()
    feed(jobs, with_pauses(2))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        apps = {listener: app.application(app.for_readers(jobs, owner_uid=ALICE))}
        thread = threading.Thread(target=server.run, args=(jobs, apps, is_over.is_set))
        thread.start()
        yield listener.getsockname()[1]
        is_over.set()
        thread.join(PATIENCE_SECONDS)


@as_root
@pytest.mark.parametrize("host", ["127.0.0.1", "::ffff:127.0.0.1"])
def test_the_jobs_user_and_root_may_read(alices_hub, host):
    for uid, status in [(ALICE, 200), (0, 200), (BOB, 403)]:
        assert [status_for(uid, alices_hub, path, host=host) for path in PRIVATE] == [status] * 4


@as_root
def test_the_command_says_why_it_was_refused(alices_hub):
    assert command("status", f"127.0.0.1:{alices_hub}", "--list")[0] == 0  # This also finishes the imports.
    with acting_as(BOB):
        code, out, (error,) = command("status", f"127.0.0.1:{alices_hub}")
    assert (code, out) == (2, "")
    assert "only to the user who runs it" in error


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_a_socket_that_its_user_has_closed_is_not_taken_for_roots(host):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as listener:
        ours = listener.getsockname()[:2]
        with socket.create_connection(ours) as client:
            theirs = client.getsockname()[:2]
            assert socket_owners.client_uid(theirs, ours) == os.geteuid()
        assert socket_owners.client_uid(theirs, ours) is None


@as_root
def test_status_shows_a_neighbours_job_only_if_it_is_given_the_url(monkeypatch):
    create_server = socket.create_server

    def as_bob(address):
        with acting_as(BOB):
            return create_server(address)

    monkeypatch.setattr(socket, "create_server", as_bob)
    hub = SimulatedHub()
    try:
        hub.add(training(), "bobs-job")
        hub.run(2)
        monkeypatch.setenv("COLLEXPORT_LISTEN", f"127.0.0.1:{hub.port}")
        code, out, errors = command("status")
        assert (code, out) == (2, "")
        assert "another user listens" in errors[0]
        assert command("status", "--list") == (0, "no job is running.\n", [])
        assert "bobs-job" in command("status", hub.url)[1]
    finally:
        hub.stop()


@pytest.mark.job
@pytest.mark.parametrize("launcher", ["taskset", "torchrun"])
def test_the_hub_stays_within_the_launchers_cores(start, launcher):
    """Both narrow the rank's mask before it starts, but torchrun's own mask is the job's."""
    cores = os.sched_getaffinity(0)
    source = f"""
        import os, time
        os.sched_setaffinity(0, [{min(cores)}])
        from collexport.probe.transport.hub_launcher import HubProcess
        from collexport.settings import load
        hub = HubProcess(load({{}}, print), "127.0.0.1")
        time.sleep({PATIENCE_SECONDS})
    """
    job = start(
        source, ranks=1, preload=COLD, env={"TORCHELASTIC_RUN_ID": "1"} if launcher == "torchrun" else {}
    )
    wait_for(job.status, lambda: f"the hub\n{job.log}")
    spare = cores - {min(cores)} if launcher == "torchrun" else set()
    assert os.sched_getaffinity(job.hub_pid()) == (spare or {min(cores)})
