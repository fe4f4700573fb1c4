"""Tests jobs' logs. Those in logs/ are of tests/jobs/unmonitored.py, on gloo and on the stand-in."""

import gzip
import os
import pickle
import random
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collexport.importers import text_file
from tests.analysing import analyze, command, damaged, refusal, report_or_none, seeded
from tests.harness import verdict
from tests.importers.test_dumps import STUCK, dump_of

HANG, LOST, NOBODY = [("hang", [2])], [("rank_lost", [2])], [("hang", [])]
EXPECTED = {
    f"{backend}-{fault}": HANG for backend in ("gloo", "nccl", "nccl2") for fault in ("sleep", "pair")
}
EXPECTED |= {"gloo-raise": LOST, "gloo-kill": LOST, "nccl-kernel": NOBODY, "nccl2-kernel": NOBODY}
LOGS = {name: (Path(__file__).parent / "logs" / f"{name}.log").read_text("utf-8") for name in EXPECTED}
PREFIXES = {
    "srun": " 0: ",
    "tee": "[default1]:",
    "ray": "\x1b[36m(RayTrainWorker pid=412, ip=10.0.0.7)\x1b[0m ",
    "kubectl": "[pod/train-0/main] 2026-01-02T03:04:05.{:09}Z ",
    "mpirun": "[1,0]<stderr>:",
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def saved(content, path=tmp_path_factory.mktemp("logs") / "slurm-123.out"):  # noqa: B008
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return saved


def found(*paths):
    return [finding[:2] for finding in verdict(analyze(*paths))]


def named(path):
    report = report_or_none(path)
    return {rank for finding in report["findings"] for rank in finding["ranks"]} if report else set()


def without(pattern, text):
    return "".join(line for line in text.splitlines(keepends=True) if not re.search(pattern, line))


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.parametrize("prefix", ["", *PREFIXES.values()], ids=["plain", *PREFIXES])
def test_real_logs_name_the_fault(saved, name, prefix):
    lines = LOGS[name].splitlines(keepends=True)
    assert found(saved("".join(prefix.format(n) + line for n, line in enumerate(lines)))) == EXPECTED[name]


def test_the_report_says_who_waited_where_and_why_the_root_cause_is_not_it(saved):
    report = analyze(saved(LOGS["nccl-pair"]))
    assert (report["state"], report["world_size"]) == ("hung", 4)
    assert report["summary"] == (
        "rank 2 (node-a) has not enqueued the collective; ranks 0, 1 waited 3 s in ALLREDUCE #4 on world"
    )
    details = report["findings"][0]["evidence"]["details"]
    assert details[1] == "rank 3: in ALLREDUCE #4 on group 2 at train.py:47 in stop"
    assert details[-1].startswith('torchrun\'s "Root Cause", rank 0, is only the first exit')


@pytest.mark.parametrize("name", ["gloo-sleep", "nccl-sleep", "nccl2-sleep"])
@pytest.mark.parametrize(
    "pattern", [r"^(?!\[rank[01]\])", r"^(?!\[rank[013]\])"], ids=["one node", "no launcher"]
)
def test_a_log_that_cannot_tell_names_nobody_and_says_what_to_set(saved, name, pattern):
    (finding,) = analyze(saved(without(pattern, LOGS[name])))["findings"]
    assert (finding["kind"], finding["ranks"]) == NOBODY[0]
    assert "TORCH_FR_BUFFER_SIZE" in finding["remedy"]


@pytest.mark.parametrize("name", EXPECTED)
def test_missing_lines_accuse_no_innocent_rank(saved, name):
    lines, guilty = LOGS[name].splitlines(keepends=True), {r for _, ranks in EXPECTED[name] for r in ranks}
    parts = [without(rf"\[rank[{ranks}]\]", LOGS[name]) for ranks in ("0", "1", "2", "3", "01", "12", "23")]
    for number, line in enumerate(lines):
        if re.search(r"\[E|Error|exitcode|Sending", line):
            parts += ["".join(lines[:number]) + line[:40], "".join(lines[number:])]
    for part in parts:
        assert named(saved(part)) <= guilty, part


def run_together(text, chance):
    return re.sub(r"\n(?=\[rank)", lambda _: chance.choice(["", "\n"]), text)


DAMAGES = [
    lambda text, chance: text.replace("\n", "\r\n"),
    lambda text, chance: re.sub(r"Error|Watchdog|rank|timed", "\x1b[1;31m\\g<0>\x1b[0m", text),
    lambda text, chance: re.sub(r"(?m)^(?=\[rank)", "\r 45%|████  | 9/20 [00:03<00:04]\x1b[A", text),
    lambda text, chance: re.sub(
        r"\n", lambda _: "\n\udcff\udcfe loss 0.1\n" if chance.random() < 0.2 else "\n", text
    ),
    lambda text, chance: "step 1\n" * chance.randrange(80_000) + text,
    lambda text, chance: text.rstrip("=\n"),
    lambda text, chance: text.replace(" ", "\xa0"),
    run_together,
]


@settings(seeded, max_examples=80)
@given(st.sampled_from(sorted(EXPECTED)), st.lists(st.sampled_from(DAMAGES), max_size=3), st.integers(0, 999))
def test_ordinary_damage_gives_the_same_answer(saved, name, damages, seed):
    text, chance = LOGS[name], random.Random(seed)
    for damage in damages:
        text = damage(text, chance)
    content = text.encode(errors="surrogateescape")
    assert found(saved(gzip.compress(content, 1)[:-4] if seed % 2 else content)) == EXPECTED[name]


@settings(seeded, max_examples=100)
@given(st.data())
def test_any_damage_gives_a_report_or_one_line(saved, data):
    lines = [line for text in LOGS.values() for line in text.encode().splitlines(keepends=True)]
    telling = [line for line in lines if re.search(rb"\[E|Error|  : |Sending|Traceback|train.py|Root", line)]
    chosen = data.draw(st.lists(st.sampled_from(telling), min_size=1, max_size=30))
    report = report_or_none(saved(b"".join(data.draw(st.just(line) | damaged(line)) for line in chosen)))
    assert report is None or report["state"] != "healthy"


def timeout(rank, sequence=7, operation="ALLREDUCE", size=8, within=None, time="1127 23:27:39"):
    return (
        f"[rank{rank}]:[E{time}.378806116 ProcessGroupNCCL.cpp:607] "
        f"[Rank {rank if within is None else within}] "
        f"Watchdog caught collective operation timeout: WorkNCCL(SeqNum={sequence}, OpType={operation}, "
        f"NumelIn={size}, NumelOut={size}, Timeout(ms)=600000) "
        "ran for 600061 milliseconds before timing out.\n"
    )


def status(rank, form, sequence=7, group="PG ID 0 PG GUID 0(default_pg)"):
    text = form.format(sequence, sequence - 1)
    return f"[rank{rank}]:[E ProcessGroupNCCL.cpp:1537] [{group} Rank {rank}] {text}\n"


def told(rank, enqueued, completed, words="dump signal due to a collective timeout from  rank 0"):
    counts = f"Last enqueued NCCL work: {enqueued}, last completed NCCL work: {completed}."
    return status(rank, f"Received a {words} and will dump the debug info. {counts}", group="PG 0")


STATUS_FORMS = [
    "Timeout at NCCL work: {0}, last enqueued NCCL work: {0}, last completed NCCL work: 76280750235782912.",
    "Exception (either an error or timeout) detected by watchdog at work: {0}, last enqueued NCCL work: {0}, "
    "last completed NCCL work: {1}.",
    " failure detected by watchdog at work sequence id: {0} PG status: last enqueued work: {0}, "
    "last started work: -1 (), last completed work: {1}",
]


def waiters(*ranks, sequence=7, **how):
    return "".join(timeout(rank, sequence, **how) + status(rank, STATUS_FORMS[1], sequence) for rank in ranks)


def old_torchrun(failed, stopped, code=-6):
    """Older versions list only the ranks that had ended by themselves."""
    lines = [f"[WARNING] Sending process {100 + rank} closing signal SIGTERM" for rank in stopped]
    lines.append(
        f"[ERROR] failed (exitcode: {code}) local_rank: {failed[0]} (pid: {100 + failed[0]}) of binary: py"
    )
    for rank in reversed(failed):
        lines += ["Root Cause (first observed failure):"] * (rank == failed[0])
        lines += ["  host      : n1", f"  rank      : {rank} (local_rank: {rank})"]
        lines.append(f"  exitcode  : {code} (pid: {100 + rank})")
    return "\n".join(lines) + "\n"


def of_torch_2_1(text):
    return re.sub(r"\[rank\d\]: ?|(?<=\[E)\d+ [\d:.]+", "", text)


@pytest.mark.parametrize("form", STATUS_FORMS)
@pytest.mark.parametrize("group", ["PG 0", "PG 0 (default_pg)", "PG ID 0 PG GUID 0(default_pg)"])
def test_the_forms_of_each_version(saved, form, group):
    text = "".join(timeout(rank) + status(rank, form, group=group) for rank in (0, 1, 3))
    assert found(saved(text + told(2, 6, 6, "global timeout from another rank"))) == HANG


SRUN = "srun: error: n1: tasks 0-1,3: Aborted (core dumped)\nsrun: error: n1: task 2: Terminated\n"
GLOO_TRACEBACKS = without(r"^(?!\[rank)", LOGS["gloo-sleep"])
SUBGROUP = timeout(3, within=1) + status(3, STATUS_FORMS[1], group="PG ID 1 PG GUID 2(tp)")
CUDA_ERROR = status(
    2, "Process group watchdog thread terminated with exception: CUDA error: an illegal address"
)
RAISED = without(r"^(?!\[rank2)", LOGS["gloo-raise"])
CASES = {
    "torchrun stopped the only silent rank": (waiters(0, 1, 3) + old_torchrun([0], [1, 2, 3]), HANG),
    "srun stopped it": (waiters(0, 1, 3) + SRUN, HANG),
    "two silent ranks": (waiters(0, 3) + old_torchrun([0], [1, 2, 3]), NOBODY),
    "a larger job": ("n1:1:2 [0] NCCL INFO comm 0x1 rank 0 nranks 8 \n" + waiters(0, 1, 3) + SRUN, NOBODY),
    "torch 2.1": (of_torch_2_1("".join(map(timeout, (0, 1, 3)))) + old_torchrun([0, 1], [2, 3]), HANG),
    "torch 2.1 with a subgroup": (
        of_torch_2_1(timeout(0) + timeout(1) + timeout(3, 9, within=1)) + old_torchrun([0, 1, 3], [2]),
        HANG,
    ),
    "torch 2.1 on gloo": (of_torch_2_1(GLOO_TRACEBACKS) + old_torchrun([0, 1, 3], [2], 1), HANG),
    "torch 2.1 with an exception": (of_torch_2_1(RAISED) + old_torchrun([2], [0, 1, 3], 1), LOST),
    "told while it waits": (waiters(0, 1) + told(3, 7, 6) + told(2, 6, 6), HANG),
    "behind, but waiting in a subgroup": (waiters(0, 1) + SUBGROUP + told(3, 6, 6), NOBODY),
    "two are behind": (
        waiters(0, 3) + told(1, 6, 6) + told(2, 6, 6) + old_torchrun([0, 3], [1, 2]),
        [("hang", [1, 2])],
    ),
    "most are behind": (
        waiters(0) + "".join(told(r, 6, 6) for r in (1, 2, 3)) + old_torchrun([0], [1, 2, 3]),
        NOBODY,
    ),
    "the desync report": (
        waiters(0, 1, 3) + "\t [2] finished collective #6, but didn't join collective #7\n",
        HANG,
    ),
    "a monitored barrier": (
        "[rank0]: RuntimeError: Rank 1 failed to pass monitoredBarrier in 9 ms\n",
        [("hang", [1])],
    ),
    "a stuck watchdog": (
        waiters(0, 1, 3) + status(2, "ProcessGroupNCCL's watchdog got stuck for 480 seconds"),
        HANG,
    ),
    "stalled in an earlier call": (waiters(0, 1, 3) + waiters(2, sequence=6), HANG),
    "a broadcast need not wait": (waiters(0, 1, 3) + waiters(2, sequence=6, operation="BROADCAST"), NOBODY),
    "it came after the timeout": (waiters(0, 1, 3) + waiters(2, time="1127 23:40:00"), HANG),
    "another operation": (waiters(0, 1, 3) + waiters(2, operation="BROADCAST"), [("mismatch", [2])]),
    "another size": (waiters(0, 1, 3) + waiters(2, size=9), [("mismatch", [2])]),
    "no majority": (waiters(0) + waiters(1, size=9), [("mismatch", [])]),
    "an uneven all-to-all": (
        waiters(0, 1, 3, operation="ALLTOALL") + waiters(2, operation="ALLTOALL", size=9),
        NOBODY,
    ),
    "it left without an error": (waiters(0, 1, 3) + old_torchrun([0, 1, 3], []), LOST),
    "a device error": (CUDA_ERROR + waiters(0, 1, 3), LOST),
    "an error after its own timeout": (waiters(0, 1, 2, 3) + RAISED, NOBODY),
    "all raise": ("".join(RAISED.replace("rank2", f"rank{rank}") for rank in range(4)), []),
    "all are killed": (old_torchrun([0, 1, 2, 3], [], -9), []),
}


@pytest.mark.parametrize("case", CASES)
def test_what_a_log_proves(saved, case):
    text, expected = CASES[case]
    assert found(saved(text)) == expected


def swap_1_and_2(text):
    return re.sub(r"(?i)(?<=rank)[ =:]*[12]\b", lambda m: m[0].translate({49: 50, 50: 49}), text)


@pytest.mark.parametrize("earlier", ["gloo-sleep", "gloo-raise", "nccl-sleep"])
@pytest.mark.parametrize("later", ["gloo-pair", "nccl2-sleep"])
def test_of_several_attempts_the_last_is_judged(saved, earlier, later):
    report = analyze(saved(swap_1_and_2(LOGS[earlier]) + LOGS[later]))
    assert [finding[:2] for finding in verdict(report)] == HANG
    assert report["notes"] == ["The log has 2 attempts. This is the last one that failed."]


def test_a_folder_with_a_log_for_each_rank_and_attempt(tmp_path):
    for attempt, name in enumerate(("gloo-raise", "gloo-sleep")):
        for rank in range(4):
            (folder := tmp_path / "run" / f"attempt_{attempt}" / str(rank)).mkdir(parents=True)
            (folder / "stderr.log").write_text(without(rf"^(?!\[rank{rank})", LOGS[name]), "utf-8")
    (tmp_path / "torchrun.out.gz").write_bytes(
        gzip.compress(without(r"^\[rank", LOGS["gloo-sleep"]).encode())
    )
    (tmp_path / "train.py").write_text(RAISED)
    assert found(tmp_path) == found(tmp_path / "torchrun.out.gz", *tmp_path.glob("run/attempt_1/*/*")) == HANG


def test_the_logs_of_two_runs_are_not_mixed(tmp_path):
    for number, name in enumerate(("gloo-sleep", "gloo-pair")):
        (tmp_path / f"slurm-{number}.out").write_text(LOGS[name], "utf-8")
    assert "are logs of different runs" in refusal(tmp_path)


def test_a_log_adds_to_dumps(tmp_path):
    for rank, calls in enumerate(STUCK):
        (tmp_path / f"trace_{rank}").write_bytes(pickle.dumps(dump_of(rank, calls)))
    assert "Only the files' dates show" in analyze(tmp_path)["notes"][-1]
    for path in tmp_path.iterdir():  # as if they were taken at once
        os.utime(path, (10**9, 10**9))
    assert found(tmp_path) == []

    (log := tmp_path / "job.log").write_text(waiters(0) + old_torchrun([0], [1, 2, 3]))
    report = analyze(tmp_path)
    assert (verdict(report), report["notes"]) == ([("hang", [3], "unknown")], [])
    assert "Root Cause" in report["findings"][0]["evidence"]["details"][-1]
    log.write_text(RAISED.replace("rank2", "rank3") + waiters(0))
    assert found(tmp_path) == [("rank_lost", [3])]


def test_text_from_a_log_stays_text(saved, tmp_path):
    log = saved(LOGS["gloo-raise"].replace("'label'", "<script>alert(1)</script>\x1b]0;title\x07\u202e"))
    code, out, _ = command("analyze", log, "--html", tmp_path / "page.html")
    assert (code, "alert(1)" in out, out.replace("\n", "").isprintable()) == (1, True, True)
    assert "&lt;script&gt;alert(1)" in (page := (tmp_path / "page.html").read_text("utf-8"))
    assert "<script>alert" not in page


def test_a_log_without_a_failure_is_unknown_and_other_text_is_refused(saved):
    assert analyze(saved("[rank0]: step 1\n"))["summary"].startswith("the log has no timeout")
    assert "log, its torch.profiler traces, its Flight Recorder dumps" in refusal(saved("Dear reader,\n"))


def test_a_log_that_unpacks_to_more_than_the_limit_is_refused(saved, monkeypatch):
    monkeypatch.setattr(text_file, "MAX_BYTES", 10**6)
    assert "is too large" in refusal(saved(gzip.compress(b"step\n" * 10**6)))
