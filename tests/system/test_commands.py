import functools
import http.server
import json
import subprocess
import sys
import threading

import pytest

from collexport.cli.main import main
from collexport.demo.scenarios import SCENARIOS
from tests.harness import PATIENCE_SECONDS, ROOT, clean_environment, free_port


@pytest.mark.job
@pytest.mark.parametrize(
    ("scenario", "verdict"),
    [(["--fix"], "Measured gain: "), (["hang"], "in upload_metrics"), (["mismatch"], "int32 on rank 2")],
)
def test_the_demo_shows_its_verdict_and_ends(tmp_path, scenario, verdict):
    environment = clean_environment() | {"COLLEXPORT_LISTEN": f"127.0.0.1:{free_port()}"}
    command = [sys.executable, "-m", "collexport", "demo", *scenario]
    done = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=2 * PATIENCE_SECONDS
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "rank 2 (" in done.stdout
    assert verdict in done.stdout


def test_the_demo_lists_its_scenarios(capsys):
    assert main(["demo", "--list"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(SCENARIOS)


def test_the_demo_has_a_fix_only_for_gc(capsys):
    assert main(["demo", "loader", "--fix"]) == 2
    assert "collexport demo gc --fix" in capsys.readouterr().err


def test_status_without_a_hub_says_what_to_do(capsys):
    assert main(["status", f"127.0.0.1:{free_port()}"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "no hub answers" in line


@pytest.mark.parametrize("body", [None, "<html>", "[1]", '{"state": "healthy"}'])
def test_status_of_something_that_is_no_hub(capsys, tmp_path, body):
    if body:
        (tmp_path / "status").write_text(body)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request).start()
        assert main(["status", f"http://127.0.0.1:{server.server_port}"]) == 2
    assert "is no collexport hub" in capsys.readouterr().err


def test_fail_on_refuses_what_is_no_kind(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["status", "--fail-on", "hang,crash"])
    assert "'crash' is no kind of finding. Allowed: straggler" in capsys.readouterr().err


def test_serve_takes_no_ranks_from_other_machines_without_a_token(capsys, monkeypatch):
    monkeypatch.delenv("COLLEXPORT_TOKEN", raising=False)
    assert main(["serve", "--listen", "0.0.0.0:0"]) == 2
    assert "COLLEXPORT_TOKEN" in capsys.readouterr().err


def test_a_closed_standard_error_leaves_the_report_whole(capsys, monkeypatch):
    monkeypatch.setenv("COLLEXPORT_WINDOW_SECONDS", "soon")  # which gives a warning
    monkeypatch.setattr(sys, "stderr", None)
    assert main(["analyze", "--json", str(ROOT / "tests" / "recording" / "format-2")]) == 1
    assert json.loads(capsys.readouterr().out)["findings"]


def test_a_closed_standard_error_puts_no_remark_among_what_the_shell_evaluates(capsys, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    monkeypatch.setattr(sys, "stderr", None)
    assert main(["doctor", "--export", "--backend", "gloo"]) == 0
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("export GLOO_SOCKET_IFNAME=")


def test_importing_starts_nothing_and_the_hub_needs_no_torch():
    source = """if True:
        import sys, threading, collexport
        assert threading.active_count() == 1
        assert not {"torch", "fastapi", "uvicorn", "prometheus_client", "opentelemetry"} & set(sys.modules)
        import collexport.cli.main, collexport.hub.api.app, collexport.hub.process.server
        import collexport.export.spans
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", source], check=True)


def test_a_command_that_asks_no_hub_does_not_import_httpx():
    source = """if True:
        import sys
        from collexport.cli.main import main
        assert main(["run", "--", "true"]) == 0
        assert "httpx" not in sys.modules
    """
    environment = clean_environment() | {"COLLEXPORT_CAPTURE": "python"}
    subprocess.run([sys.executable, "-c", source], env=environment, check=True)
