import os

import pytest

import collexport
from collexport.settings import Settings, load

WRONG = [
    ("listen", "tcp://10.0.0.1:10074", "host:port"),
    ("listen", "10074", "host:port"),
    ("hub", "node-a:10074", "http://"),
    ("public_url", "monitor:10074", "http://"),
    ("public_url", "https://monitor/?job=a", "no login, query or fragment"),
    ("window_seconds", "soon", "from 1 to 86400"),
    ("window_seconds", "nan", "from 1 to 86400"),
    ("min_lost_fraction", 5, "from 0 to 1"),
    ("linger_seconds", -1, "from 0 to 86400"),
    ("queue_size", 0, "whole number"),
    ("queue_size", 1.5, "whole number"),
    ("queue_size", True, "whole number"),
    ("recording_megabytes", 0, "from 1 to"),
    ("capture", "magic", "auto, python or native"),
    ("disabled", "maybe", "0 or 1"),
]


@pytest.fixture(autouse=True)
def _no_variables(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("COLLEXPORT_", "SLURM")):
            monkeypatch.delenv(name)


@pytest.mark.parametrize(("name", "value", "allowed"), WRONG)
def test_a_wrong_keyword_raises(name, value, allowed):
    with pytest.raises(ValueError, match=allowed) as raised:
        collexport.enable(**{name: value})
    assert f"{name}={value!r}" in str(raised.value)
    assert collexport.status().summary == "collexport is not enabled"


def test_an_unknown_keyword_raises_even_when_disabled():
    with pytest.raises(TypeError, match=r"window=30 .* window_seconds"):
        collexport.enable(window=30, disabled=True)


@pytest.mark.parametrize(("name", "value", "allowed"), WRONG)
def test_a_wrong_variable_warns_and_leaves_the_default(monkeypatch, name, value, allowed):
    monkeypatch.setenv(f"COLLEXPORT_{name.upper()}", str(value))
    warnings = []
    assert load({}, warnings.append) == Settings()
    (warning,) = warnings
    assert f"COLLEXPORT_{name.upper()}='{value}'" in warning
    assert allowed in warning


def test_the_warning_goes_to_the_jobs_log(monkeypatch, caplog):
    monkeypatch.setenv("COLLEXPORT_QUEUE_SIZE", "lots")
    collexport.enable(disabled=True)
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("collexport", "WARNING")


def test_a_keyword_wins_and_unknown_variables_are_ignored(monkeypatch):
    monkeypatch.setenv("COLLEXPORT_PORT", "tcp://10.0.0.1:10074")
    monkeypatch.setenv("COLLEXPORT_WINDOW_SECONDS", "30")
    monkeypatch.setenv("COLLEXPORT_QUEUE_SIZE", "wrong, but overridden")
    settings = load({"queue_size": 99}, pytest.fail)
    assert (settings.window_seconds, settings.queue_size) == (30.0, 99)


@pytest.mark.parametrize("name", ["token", "read_token", "webhook"])
def test_a_secret_is_never_shown(name):
    with pytest.raises(ValueError, match="ASCII") as raised:
        load({name: "https://sécret"}, pytest.fail)
    assert "sécret" not in str(raised.value)
    assert "//secret" not in repr(load({name: "https://secret"}, pytest.fail))


def test_the_recording_folder_follows_xdg_and_can_be_switched_off(monkeypatch, tmp_path):
    assert Settings().recording_dir == str(tmp_path / "state" / "collexport")
    assert load({"recording_dir": tmp_path}, pytest.fail).recording_dir == str(tmp_path)
    assert load({"recording_dir": ""}, pytest.fail).recording_dir is None
    monkeypatch.setenv("COLLEXPORT_RECORDING_DIR", "")
    assert load({}, pytest.fail).recording_dir is None


def test_names_come_from_slurm_else_from_the_script(monkeypatch):
    monkeypatch.setattr("sys.argv", ["/somewhere/finetune.py"])
    assert Settings().job == "finetune"
    monkeypatch.setenv("SLURM_JOB_NAME", "llama-ft")
    monkeypatch.setenv("SLURMD_NODENAME", "node-b")
    assert (Settings().job, Settings().node_name) == ("llama-ft", "node-b")
