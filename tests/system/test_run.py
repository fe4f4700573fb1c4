"""`collexport run` on commands that know nothing of it."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress

import pytest

from tests.harness import PATIENCE_SECONDS, RUN, clean_environment, wait_for
from tests.hub.endpoint import Endpoint

pytestmark = pytest.mark.job

JOB = """
    import time, torch, torch.distributed as dist
    from pathlib import Path
    BEFORE
    dist.init_process_group("gloo")
    AFTER
    stop = torch.zeros(1)
    while not stop.item():
        time.sleep(0.1 if dist.get_rank() == 1 else 0.02)
        dist.all_reduce(stop.fill_(Path("stop").exists()))
    dist.destroy_process_group()
"""


def script(before="", after=""):
    return JOB.replace("BEFORE", before).replace("AFTER", after)


def run(*command, env=None, **options):
    environment = clean_environment() | (env or {})
    return subprocess.run(
        [*RUN, *command], env=environment, capture_output=True, text=True, timeout=PATIENCE_SECONDS, **options
    )


def parts(job):
    """What was printed as it came, and the final report."""
    live, _, final = job.log.rpartition("collexport: the final report:\n")
    return live, final


@pytest.mark.parametrize("redirection", ["", "> /dev/null 2>&1"], ids=["shared output", "redirected"])
def test_a_straggler_is_printed_once_as_it_comes_and_in_the_final_report(start, redirection):
    shell = (*RUN, "sh", "-c", f'"$@" {redirection}; exit $?', "sh")
    name = os.fsdecode(b"<b>\x1b[2J\n\xff")
    job = start(script(), ranks=2, torchrun=[], wrapper=shell, recording_dir="", job=name, node=name)
    job.wait_for_log("costs this job")
    job.finish()
    live, final = parts(job)
    assert live.count("collexport: rank 1 (<b>\\x1b[2J\\n\\udcff) costs this job") == 1
    assert final.startswith("rank 1 (")
    assert ": finished, 2 of 2 ranks" in final
    assert (live.count("collexport: this run has made "), final.count("\nsteps: ")) == (1, 1)
    assert "\x1b" not in job.log
    wait_for(lambda: not job.pids(), "the hub to end")


@pytest.mark.parametrize("ending", ["dist.destroy_process_group()", "pass"])
def test_without_run_a_rank_logs_the_closing_summary_before_it_exits(start, ending):
    source = f"""
        import os, time, torch, torch.distributed as dist, collexport
        collexport.enable()
        dist.init_process_group("gloo")
        stop, steps = torch.zeros(1), 0
        while not stop.item():
            time.sleep(0.02)
            dist.all_reduce(stop.fill_(os.path.exists("stop")))
            collexport.step()
            steps += 1
        print(f"counted {{steps}}.")
        {ending}
    """
    job = start(source, ranks=2)
    job.wait_for_status(lambda report: report["steps"])
    job.finish()
    (count,) = re.findall(r"collexport: this run has made (\d+) steps of [\d.]+ m?s on average: ", job.log)
    assert job.log.count(f"counted {count}.") == 2


@pytest.mark.smoke
def test_a_job_that_dies_at_once_gets_its_verdict_its_webhook_and_its_exit_code(start):
    source = script(after="if dist.get_rank() == 1: raise ValueError('planted')")
    with Endpoint() as endpoint:
        options = {"recording_dir": "", "linger_seconds": 0, "webhook": endpoint.url}
        job = start(source, ranks=2, torchrun=[], wrapper=RUN, **options)
        assert job.wait() == [1]
        assert [(post["kind"], post["ranks"]) for post in endpoint.posts] == [("rank_lost", [1])]
    live, final = parts(job)
    assert live.count("collexport: rank 1 (") == 1, job.log
    assert "ValueError: planted" in final
    assert ": failed, " in final


@pytest.mark.parametrize("where", ["before", "after"])
def test_the_scripts_own_settings_win(start, where):
    source = script(**{where: "import collexport; collexport.enable(job='mine')"})
    job = start(source, ranks=2, torchrun=[], wrapper=RUN)
    job.wait_for_status(lambda report: (report["job"], report["ranks_reporting"]) == ("mine", 2))
    job.finish()
    assert job.log.count("the final report") == 1
    assert "job mine (run " in parts(job)[1]
    assert "takes no events" not in job.log


def test_a_module_that_spawns_its_ranks_is_monitored_under_its_name(tmp_path):
    (tmp_path / "trainer").mkdir()
    (tmp_path / "trainer" / "__init__.py").write_text("import torch")
    source = """
        import os, torch.distributed as dist, torch.multiprocessing as mp
        def main(rank):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            dist.barrier()
        if __name__ == "__main__":
            mp.spawn(main, nprocs=2)
    """
    (tmp_path / "trainer" / "finetune.py").write_text(textwrap.dedent(source))
    env = {"COLLEXPORT_LISTEN": "127.0.0.1:0", "COLLEXPORT_LINGER_SECONDS": "0"}
    result = run(sys.executable, "-m", "trainer.finetune", cwd=tmp_path, env=env)
    assert (result.returncode, result.stdout) == (0, "")
    assert "job finetune (run " in result.stderr
    assert ": finished, 2 of 2 ranks" in result.stderr


@pytest.mark.parallel
def test_another_python_starts_as_it_would_without_us(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('site')")
    (tmp_path / "usercustomize.py").write_text("print('user')")
    show = "import sys, sitecustomize; print(sitecustomize.__file__, sys.path, sorted(sys.modules))"
    # The Python that the venv was made from runs `usercustomize`.
    command, env = [sys._base_executable, "-c", show], {"PYTHONPATH": str(tmp_path)}
    alone = subprocess.run(
        command, env=clean_environment() | env, capture_output=True, text=True, cwd=tmp_path
    )
    result = run(*command, env=env, cwd=tmp_path)
    assert alone.stdout.startswith("site\nuser\n")
    assert (result.returncode, result.stdout) == (0, f"site\n{alone.stdout}")  # `run` is a Python too
    assert result.stderr.startswith("collexport: nothing was monitored")


@pytest.mark.parallel
def test_a_python_with_torch_but_without_collexport_is_not_broken(tmp_path):
    (tmp_path / "torch.py").write_text("answer = 42")
    (tmp_path / "collexport.py").write_text("raise ImportError")
    (tmp_path / "job.py").write_text("import torch; print(torch.answer, type(torch.__loader__).__name__)")
    result = run(sys.executable, tmp_path / "job.py")
    assert (result.returncode, result.stdout) == (0, "42 SourceFileLoader\n")


@pytest.mark.parallel
def test_an_error_in_the_users_sitecustomize_is_still_reported(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import not_installed")
    result = run("sh", "-c", f"PYTHONPATH=$PYTHONPATH:{tmp_path} {sys.executable} -c pass")
    assert "No module named 'not_installed'" in result.stderr


@pytest.mark.parametrize(("line", "code"), [("exit 7", 7), ("kill -9 $$", 137), ("read n; exit $n", 3)])
@pytest.mark.parallel
def test_the_exit_code_and_the_input_are_the_commands(line, code):
    assert run("sh", "-c", line, input="3\n").returncode == code


@pytest.mark.parallel
def test_a_command_that_cannot_be_run_is_named(tmp_path):
    (tmp_path / "train.py").touch()
    for command, code, words in [
        (["torchrunn"], 127, "cannot run 'torchrunn': No such file"),
        ([tmp_path / "train.py"], 126, "or `torchrun` before it"),
        ([], 2, "there is no command"),
    ]:
        result = run(*command)
        assert (result.returncode, words in result.stderr) == (code, True), result.stderr


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_command_once_whether_it_goes_to_us_or_to_the_group(send):
    source = """
        import signal
        got, wanted = [], {signal.SIGINT, signal.SIGTERM}
        signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
        while print(got, flush=True) or signal.SIGTERM not in got:
            got.append(int(signal.sigwait(wanted)))
    """
    command = [*RUN, sys.executable, "-c", textwrap.dedent(source)]
    options = {"env": clean_environment(), "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(command, **options) as process:
        try:
            process.stdout.readline()
            send(process.pid, signal.SIGINT)
            process.stdout.readline()
            process.terminate()
            assert process.wait(PATIENCE_SECONDS) == 0
            assert json.loads(process.stdout.readlines()[-1]) == [signal.SIGINT, signal.SIGTERM]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
