"""Tests what `analyze` does whatever its input is: it spares that input, and it fails with one line."""

import os
import pickle
import subprocess
import sys

import pytest

from collexport import __version__
from collexport.cli import analyze
from collexport.cli.main import main
from tests.analysing import command, refusal
from tests.harness import PATIENCE_SECONDS
from tests.hub.feeding import with_pauses
from tests.importers.test_dumps import STUCK, as_json, dump_of
from tests.recording.recorded import record

# Analyses a table with each of these numbers of MiB to spare, and prints the exit codes.
SHORT_OF_MEMORY = """
import mmap, os, resource, signal, sys
from collexport.cli.main import main

for spare in range(1, 13):
    if os.fork() == 0:
        size = int(open("/proc/self/statm").read().split()[0]) * mmap.PAGESIZE + spare * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (size, size))
        signal.alarm(int(sys.argv[2]))
        sys.exit(main(["analyze", sys.argv[1]]))
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def write_table(path, steps):
    rows = (f"{rank},world,ALLREDUCE,{step},{step}.1,{step}.2\n" for step in range(steps) for rank in (0, 1))
    path.write_text("rank,group,operation,sequence,start,end\n" + "".join(rows))
    return path


@pytest.fixture
def inputs(tmp_path):
    """A folder with each kind of input. `run` is a link to the one run in `runs`."""
    job, _ = record(tmp_path / "runs", with_pauses(2))
    (tmp_path / "run").symlink_to(job.recorder.path)
    write_table(tmp_path / "events.csv", 10)
    (dumps := tmp_path / "dumps").mkdir()
    for rank, calls in enumerate(STUCK):
        (dumps / f"trace_{rank}").write_bytes(pickle.dumps(dump_of(rank, calls)) if rank else b"")
        (dumps / f"trace_{rank}.json").write_bytes(as_json(dump_of(rank, calls)))
    return tmp_path


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("run", "run/events-000000.gz"),
        ("run/events-000000.gz", "run/run.json"),
        ("runs", "run/report.json"),
        ("dumps", "dumps/trace_1"),
        ("dumps/trace_", "dumps/trace_0"),
        ("dumps/trace_1", "dumps/trace_2"),
        ("dumps", "dumps/trace_1.json"),
        ("events.csv", "events.csv"),
    ],
)
def test_the_page_replaces_no_file_of_the_input(inputs, source, target, link):
    page, before = inputs / ("page.html" if link else target), (inputs / target).read_bytes()
    if link:
        link(inputs / target, page)
    assert "it is part of the input" in refusal(inputs / source, "--html", page)
    assert (inputs / target).read_bytes() == before


def test_the_page_does_not_become_a_file_of_a_recording(inputs):
    assert "it is part of the input" in refusal(inputs / "run", "--html", inputs / "run/events-000001.gz")


@pytest.mark.parametrize("source", ["run", "dumps"])
def test_a_page_beside_the_input_is_replaced(inputs, source):
    (page := inputs / source / "page.html").write_text("earlier")
    assert command("analyze", inputs / source, "--html", page)[2] == []
    assert page.read_text().startswith("<!doctype html>")


@pytest.mark.job
@pytest.mark.parallel
def test_a_table_that_does_not_fit_in_memory_gives_one_line(tmp_path):
    table = write_table(tmp_path / "events.csv", 50_000)
    arguments = [sys.executable, "-c", SHORT_OF_MEMORY, table, str(int(PATIENCE_SECONDS))]
    done = subprocess.run(arguments, capture_output=True, text=True)
    errors = [line for line in done.stderr.splitlines() if not line.endswith("%")]
    assert done.stdout.split() == ["2"] * 12
    assert ["too large for this machine's memory" in line for line in errors] == [True] * 12


def test_a_page_that_does_not_fit_in_memory_gives_one_line(inputs, monkeypatch):
    monkeypatch.setattr(analyze, "saved_page", lambda *_: bytes(2**60))
    assert "too large" in refusal(inputs / "events.csv", "--html", inputs / "page.html")


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"collexport {__version__}\n"
