"""Building the native kernel, and going on without it. The stand-in compiler only saves time."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from collexport.native import builds, compiler, work_methods
from tests.harness import PATIENCE_SECONDS, ROOT, RUN, clean_environment, wait_for

pytestmark = [pytest.mark.job, pytest.mark.parallel]

JOB = """
    import json, time, torch, torch.distributed as dist, collexport
    from pathlib import Path
    collexport.enable()
    dist.init_process_group("gloo")
    while len(collexport.status().ranks) < dist.get_world_size():
        time.sleep(0.05)
    dist.barrier()
    captures = [rank.capture for rank in collexport.status().ranks]
    Path(f"result-{dist.get_rank()}.json").write_text(json.dumps(captures))
    dist.destroy_process_group()
"""
BUSY_JOB = """
    import os, time, torch, torch.distributed as dist, collexport
    from pathlib import Path
    collexport.enable()
    dist.init_process_group("gloo")
    stop, calls = torch.zeros(1), 0
    while not stop.item():
        stop[0] = os.path.exists("stop")
        dist.all_reduce(stop)
        calls += 1
        calls % 100 or time.sleep(0.1)
    Path(f"result-{dist.get_rank()}.json").write_text(str(calls))
    dist.destroy_process_group()
"""
COMPILER = """#!/bin/sh
for last; do :; done
case $last in *.o) exit 0;; esac
echo $$ >> {folder}/compilations
echo half > "$last"
while [ -e {folder}/hold ]; do sleep 0.05; done
[ -e {folder}/fail ] && echo "error: planted" >&2 && exit 1
cp {library} "$last"
"""


@pytest.fixture
def env(tmp_path, native_cache):
    (library,) = native_cache.glob("collexport/*.so")
    (script := tmp_path / "compiler").write_text(COMPILER.format(folder=tmp_path, library=library))
    script.chmod(0o755)
    (tmp_path / "compilations").touch()
    return {"CXX": str(script), "XDG_CACHE_HOME": str(tmp_path / "cache")}


def build(env, **options):
    command = [sys.executable, "-m", "collexport", "build"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=clean_environment() | env, **pipes, **options)


def outcome(process):
    output, errors = process.communicate(timeout=PATIENCE_SECONDS)
    return process.returncode, output.strip(), errors


def compilations(folder):
    return len((folder / "compilations").read_text().split())


def test_eight_builds_at_once_compile_once(env, tmp_path):
    ((code, path),) = {outcome(process)[:2] for process in [build(env) for _ in range(8)]}
    assert (code, compilations(tmp_path)) == (0, 1)
    assert {file.suffix for file in Path(path).parent.iterdir()} == {".so", ".lock"}


def test_a_killed_build_leaves_no_library_and_blocks_nobody(env, tmp_path):
    (tmp_path / "hold").touch()
    killed = build(env, start_new_session=True)
    wait_for(lambda: compilations(tmp_path), "the compiler")
    os.killpg(killed.pid, signal.SIGKILL)
    outcome(killed)
    assert not list(tmp_path.glob("cache/collexport/*.so"))
    (tmp_path / "hold").unlink()
    assert outcome(build(env))[0] == 0


def test_a_build_that_is_stuck_is_waited_for_only_so_long(env, tmp_path, monkeypatch):
    (tmp_path / "hold").touch()
    stuck = build(env, start_new_session=True)
    try:
        wait_for(lambda: compilations(tmp_path), "the compiler")
        os.killpg(stuck.pid, signal.SIGSTOP)
        (tmp_path / "hold").unlink()
        monkeypatch.setenv("CXX", env["CXX"])
        monkeypatch.setattr(builds, "LOCK_TIMEOUT_SECONDS", 0.1)
        library = builds.build(tmp_path / "cache" / "collexport")
        loaded = library.stat().st_ino
    finally:
        os.killpg(stuck.pid, signal.SIGCONT)
    assert (*outcome(stuck)[:2], library.stat().st_ino) == (0, str(library), loaded)


def test_enable_waits_for_the_build_when_asked_for_native_and_auto_then_uses_it(env, tmp_path, start):
    for wanted in ("native", "auto"):
        assert start(JOB, ranks=2, capture=wanted, env=env).finish() == [["native"] * 2] * 2
        assert compilations(tmp_path) == 1


def captures(report):
    return [rank["capture"] for rank in report["ranks"]]


@pytest.mark.parametrize("how", [{}, {"torchrun": []}, {"wrapper": RUN}], ids=["plain", "torchrun", "run"])
def test_one_idle_process_builds_beside_the_job_and_the_ranks_change_over(env, tmp_path, start, how):
    (tmp_path / "hold").touch()
    job = start(BUSY_JOB, ranks=2, capture="auto", env=env, **how)
    wait_for(lambda: compilations(tmp_path), "the compiler")
    assert os.sched_getscheduler(int((tmp_path / "compilations").read_text())) == os.SCHED_IDLE
    job.wait_for_status(lambda report: captures(report) == ["python"] * 2)
    assert len(job.pids(b"idle_build")) == 1
    (tmp_path / "hold").unlink()
    job.wait_for_status(lambda report: captures(report) == ["native"] * 2)
    calls = job.finish()
    (report,) = job.folder.glob("recordings/*/report.json")

    def counted():
        return [(rank["collectives"], rank["dropped"]) for rank in json.loads(report.read_text())["ranks"]]

    wait_for(lambda: counted() == [(count, 0) for count in calls], counted)
    assert compilations(tmp_path) == 1


def test_the_build_ends_with_the_job_and_does_not_count_as_failed(env, tmp_path, start):
    (tmp_path / "hold").touch()
    job = start(BUSY_JOB, ranks=1, capture="auto", env=env)
    wait_for(lambda: compilations(tmp_path), "the compiler")
    job.finish()
    wait_for(lambda: not job.pids(), "the build's end")
    assert [file.suffix for file in tmp_path.glob("cache/collexport/*")] == [".lock"]


def test_a_busy_job_is_told_once_why_it_stays_in_python_and_no_failure_is_repeated(env, tmp_path, start):
    def advice(**variables):
        job = start(BUSY_JOB, ranks=1, capture="auto", env=env | variables)
        job.wait_for_log("in Python costs rank 0")
        job.finish()
        (line,) = [line for line in job.said() if "in Python" in line]
        return line

    assert "no compiler 'no-such-compiler'. Install g++" in advice(CXX="no-such-compiler")
    (tmp_path / "fail").touch()
    first, second = advice(), advice()
    (kept,) = tmp_path.glob("cache/collexport/*.log")
    assert (f"The output is in {kept}" in first, "error: planted" in kept.read_text()) == (True, True)
    assert ("`collexport build` tries again" in second, compilations(tmp_path)) == (True, 1)


def test_without_a_compiler_the_job_runs_and_says_why_it_is_in_python(env, start):
    env["CXX"] = "no-such-compiler"
    job = start(JOB, ranks=1, capture="native", env=env)
    assert job.finish() == [["python"]]
    (warning,) = job.said()
    assert "there is no compiler 'no-such-compiler'" in warning
    code, _, errors = outcome(build(env))
    assert (code, "Install g++" in errors) == (2, True)


def test_free_threaded_python_gets_no_library_that_would_turn_its_gil_on(program):
    source = "from collexport.native import compiler; compiler.find_compiler()"
    python = program("python3.14t", "see .ci/install-programs")
    done = subprocess.run([python, "-c", source], cwd=ROOT, capture_output=True, text=True)
    assert "BuildError: native capture would turn the GIL" in done.stderr


def test_a_cache_that_cannot_be_written_is_named(env):
    code, _, errors = outcome(build(env | {"XDG_CACHE_HOME": "/dev/null"}))
    assert (code, "Set XDG_CACHE_HOME" in errors) == (2, True)


def test_a_library_that_fails_its_trial_is_not_kept(env, tmp_path):
    Path(env["CXX"]).write_text(COMPILER.format(folder=tmp_path, library="/etc/hostname"))
    code, _, errors = outcome(build(env))
    assert (code, "its trial has failed" in errors, [*tmp_path.glob("cache/*/*.so")]) == (2, True, [])


def test_a_library_that_cannot_be_loaded_costs_one_warning(env, tmp_path, start):
    (folder := tmp_path / "cache" / "collexport").mkdir(parents=True)
    (folder / builds.file_name()).write_text("no library")
    job = start(JOB, ranks=1, capture="auto", env=env)
    assert job.finish() == [["python"]]
    assert ["cannot be loaded" in line for line in job.said()] == [True]


def test_a_build_in_the_environment_is_found_with_no_cache(env, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setenv("CXX", env["CXX"])
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null")
    assert builds.find() is None
    assert builds.build(builds.environment_folder()) == builds.find()


def test_another_torch_has_another_build(tmp_path, monkeypatch):
    name = builds.file_name()
    (tmp_path / "version.py").write_text("__version__ = '9.0'")
    monkeypatch.setattr(compiler, "torch_folder", lambda: tmp_path)
    assert builds.file_name() != name


RICHER_WORK = """
class Work : public Base {
 public:
  virtual ~Work() {}
  // virtual void mentioned();
  virtual int pause(std::pair<int, int> /*unnamed*/, const int& times = std::max(1, 2)) const { return 0; }
  [[nodiscard]] virtual std::pair<int, int>
  pause(std::unique_ptr<int> moved) noexcept { return {}; }

 protected:
  virtual void hidden() {}
};
"""
FORWARDING = """
template <typename F> struct Parameter;
template <typename T> struct Parameter<void(T)> { using Type = T; };
struct Backend : Work {
  int pause(std::pair<int, int> pair, const int& times) const override { return pair.second * times; }
  std::pair<int, int> pause(std::unique_ptr<int> moved) noexcept override { return {*moved, 0}; }
};
struct Forwarding : Work { Work* work_ = new Backend; OVERRIDES };
int main() {
  Work* work = new Forwarding;
  return work->pause({0, 20}) + work->pause(std::make_unique<int>(2)).first;
}
"""


@pytest.mark.usefixtures("native_cache")  # for its word on a missing compiler
def test_methods_that_a_later_torch_adds_to_work_are_passed_on(tmp_path):
    forwarding = FORWARDING.replace("OVERRIDES", work_methods.overrides(RICHER_WORK))
    (tmp_path / "main.cpp").write_text(f"#include <memory>\nstruct Base {{}};{RICHER_WORK}{forwarding}")
    subprocess.run([*compiler.find_compiler(), "-std=c++20", "main.cpp"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "a.out"]).returncode == 42
