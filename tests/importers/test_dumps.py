"""Tests Flight Recorder dumps as NCCL writes them. tests/device/test_dumps.py has real ones, and
tests/system/test_gloo_dumps.py those of gloo.
"""

import json
import os
import pickle
import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from collexport.importers.flight_recorder import dump, safe_pickle
from tests.analysing import analyze, damaged, refusal, report_or_none, seeded
from tests.harness import verdict

# Two pipeline stages of two ranks.
GROUPS = {"0": [0, 1, 2, 3], "1": [0, 1], "2": [2, 3], "3": [0, 2], "4": [1, 3]}


def dump_of(rank, calls, only_active=False, began_ns=10**18):
    """A call is `GROUP NAME NUMBER`, with `.` after it if it has finished, or `!` if it has begun."""
    own = [name for name, ranks in GROUPS.items() if rank in ranks]
    status = {name: {"last_enqueued_collective": -1, "last_completed_collective": -1} for name in own}
    descriptions = {name: "default_pg" if name == "0" else f"group {name}" for name in own}
    entries, numbers = [], Counter()
    for record_id, call in enumerate(calls):
        group, name, number, mark = re.fullmatch(r"(\d) (.*) (\d+)([.!]?)", call).groups()
        is_message = bool(re.match("send|recv|coalesced", name))
        numbers[group, is_message] = int(number)
        status[group]["last_enqueued_collective"] = int(number)
        if mark == ".":
            status[group]["last_completed_collective"] = int(number)
        entry = {
            "record_id": record_id,
            "pg_id": own.index(group),
            "process_group": (group, descriptions[group]),
            "collective_seq_id": numbers[group, False],
            "p2p_seq_id": numbers[group, True],
            "is_p2p": is_message and name != "coalesced",
            "profiling_name": f"nccl:{name}",
            "time_created_ns": began_ns + record_id,
            "state": {".": "completed", "!": "started", "": "scheduled"}[mark],
            "retired": mark == ".",
            "input_sizes": [[8]],
            "input_dtypes": ["Float"],
            "frames": [
                {"name": "all_reduce", "filename": "/lib/site-packages/torch/distributed/c10d.py", "line": 9},
                {"name": "step", "filename": "/src/train.py", "line": 40},
            ],
        }
        entries += [entry] * (mark != "." or not only_active)
    return {
        "version": "2.10",
        "pg_config": {n: {"name": n, "desc": descriptions[n], "ranks": str(GROUPS[n])} for n in own},
        "pg_status": {str(own.index(name)): status[name] for name in own},
        "entries": entries,
    }


START = ["0 all_reduce 1."]
# Rank 3 does not come. Rank 2 waits for it, and the first stage for the second.
STUCK = [
    [*START, "1 all_reduce 1.", "3 recv 0<-1 1", "1 all_reduce 2"],
    [*START, "1 all_reduce 1.", "4 recv 0<-1 1", "1 all_reduce 2"],
    [*START, "2 all_reduce 1.", "2 all_reduce 2", "3 send 1->0 1"],
    [*START, "2 all_reduce 1."],
]


NO_WAIT = "no rank waits in a call that this input shows; it says nothing of the job's pace"


@pytest.fixture
def save(tmp_path):
    def save(calls=STUCK, name="trace_{}", only_active=False, pack=pickle.dumps):
        for rank, own in enumerate(calls):
            if own is not None:
                (tmp_path / name.format(rank)).write_bytes(pack(dump_of(rank, own, only_active)))
        return tmp_path

    return save


def as_json(content):
    return json.dumps(content).encode()


def found(path):
    return [(kind, ranks) for kind, ranks, _ in verdict(analyze(path))]


@pytest.mark.parametrize("only_active", [False, True])
@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        pytest.param(STUCK, [("hang", [3])], id="a rank does not come"),
        pytest.param([*STUCK[:3], None], [("hang", [3])], id="the absent rank left no dump"),
        pytest.param([None, *STUCK[1:]], [("hang", [3])], id="a waiting rank left no dump"),
        pytest.param([START] * 4, [], id="nobody waits"),
        pytest.param(
            [[*START, "0 all_reduce 2"]] * 2
            + [[*START, "2 all_reduce 1.", "0 all_reduce 2"], [*START, "2 all_reduce 1", "0 all_reduce 2"]],
            [("hang", [3])],
            id="a device has stopped in a collective that its peer has finished",
        ),
        pytest.param([[*START, "0 all_reduce 2"]] * 4, [("hang", [])], id="all have come"),
        pytest.param(
            [[*START, "0 all_reduce 2!"]] * 3 + [[*START, "0 all_reduce 2"]],
            [("hang", [3])],
            id="all have queued it, and one device has not begun it",
        ),
        pytest.param(
            [[*START, "0 all_reduce 2"]] * 3 + [[*START, "0 broadcast 2"]], [("mismatch", [3])], id="mismatch"
        ),
        pytest.param(
            [
                [*START, "3 recv 0<-1 1", "3 send 0->1 2"],
                START,
                [*START, "3 recv 1<-0 1", "3 send 1->0 2"],
                START,
            ],
            [("hang", [0, 2])],
            id="both receive first",
        ),
        pytest.param(
            [
                [*START, "3 recv 0<-1 1", "3 send 0->1 1", "3 coalesced 1.", "0 all_reduce 2"],
                [*START, "0 all_reduce 2"],
                [*START, "3 recv 1<-0 1", "3 send 1->0 1", "3 coalesced 1."],
                [*START, "0 all_reduce 2"],
            ],
            [("hang", [2])],
            id="the messages of a finished batch stay scheduled",
        ),
        pytest.param(
            [[*START, "0 recv 0<-2 1", "0 send 0->2 1", "0 coalesced 1"], *[START] * 3],
            [("hang", [2])],
            id="a batch has the number of the collective before it",
        ),
    ],
)
def test_who_is_named(save, calls, expected, only_active):
    assert found(save(calls, only_active=only_active)) == expected


def test_the_finding_gives_the_collective_and_the_blamed_ranks_last_line(save):
    report = analyze(save())
    (finding,) = report["findings"]
    assert (report["state"], finding["where"]) == ("hung", "train.py:40 in step")
    assert finding["summary"] == "rank 3 has not come; rank 2 waits in ALLREDUCE #2 on group 2"


def test_a_missing_dump_is_never_healthy_and_blames_nobody_by_itself(save):
    report = analyze(save([START, None, START, START]))
    assert (report["state"], report["findings"]) == ("unknown", [])
    assert report["notes"] == ["There is no dump of rank 1."]


def test_a_rank_that_was_dumped_while_the_job_ran_is_not_blamed(save):
    later = [f"0 all_reduce {number}." for number in range(1, 100)]
    report = analyze(save([later, later, later[:10], later]))
    assert (report["state"], report["findings"]) == ("unknown", [])


def test_a_call_in_flight_in_an_early_dump_does_not_hide_a_later_hang(save):
    def a_second_apart(content):
        for entry in content["entries"]:
            entry.update(time_created_ns=10**18 + entry["record_id"] * 10**9, timeout_ms=10_000)
        return pickle.dumps(content)

    later = [f"0 all_reduce {number}." for number in range(1, 100)]
    stuck, early = [*later, "0 all_reduce 100"], [*later[:9], "0 all_reduce 10"]
    assert found(save([stuck, later, early, stuck], pack=a_second_apart)) == [("hang", [1])]


def test_a_rank_is_not_blamed_that_lacks_calls_which_were_over_at_once(save):
    def timed(content):
        for entry in content["entries"]:
            entry["time_discovered_completed_ns"] = entry["time_created_ns"] + 10**8
        return pickle.dumps(content)

    later = [*START, "0 all_reduce 2.", "0 all_reduce 3."]
    report = analyze(save([START, later[:2], later, later], pack=timed))
    assert (report["state"], report["findings"]) == ("unknown", [])


def test_a_call_that_gloo_has_not_marked_yet_on_one_rank_has_finished(save):
    def as_gloo(content):
        return as_json(content).replace(b"nccl:", b"gloo:")

    assert analyze(save([START, ["0 all_reduce 1"], START, START], pack=as_gloo))["summary"] == NO_WAIT


def test_a_dump_that_is_left_from_an_earlier_run_counts_as_missing(save):
    further = [*START, "2 all_reduce 1.", "2 all_reduce 2.", "2 all_reduce 3."]
    (save() / "trace_3").write_bytes(pickle.dumps(dump_of(3, further, began_ns=10**18 - 600 * 10**9)))
    report = analyze(save(STUCK[:3]))
    assert (verdict(report), "earlier run" in report["notes"][0]) == ([("hang", [3], "unknown")], True)


def test_dumps_without_a_hang_do_not_prove_a_job_healthy(save):
    report = analyze(save([START] * 4))
    assert (report["state"], report["summary"], report["findings"]) == ("unknown", NO_WAIT, [])


def write_dump(folder, rank, calls, began, written=None, size=4, timeout=600, backend="nccl", gap=0.01):
    """Writes a dump of a job with only the default group. Its calls are `gap` apart. Times are in seconds."""
    content = dump_of(0, calls)
    content["pg_status"] = {"0": content["pg_status"]["0"]}
    config = {"0": {"desc": "default_pg", "ranks": list(range(size))}}
    content["pg_config"] = config if backend == "nccl" else {}
    for entry in content["entries"]:
        start_ns = 10**18 + int(began * 10**9) + entry["record_id"] * int(gap * 10**9)
        name = entry["profiling_name"].replace("nccl", backend)
        entry.update(time_created_ns=start_ns, timeout_ms=timeout * 1000, profiling_name=name)
    (path := folder / f"comm_lib_trace_rank_{rank}").write_bytes(pickle.dumps(content))
    if written is not None:
        os.utime(path, (10**9 + written, 10**9 + written))


WAITING = [*START, "0 all_reduce 2"]


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
@pytest.mark.parametrize(("old_size", "new_size"), [(16, 4), (6, 4), (2, 4)])
def test_only_the_newest_job_under_a_prefix_is_judged(tmp_path, old_size, new_size, backend):
    for rank in range(old_size):
        write_dump(tmp_path, rank, START if rank == 5 else WAITING, 0, size=old_size, backend=backend)
    for rank in range(new_size):
        write_dump(tmp_path, rank, START if rank == 1 else WAITING, 3600, size=new_size, backend=backend)
    report = analyze(tmp_path)
    assert (verdict(report), report["world_size"]) == ([("hang", [1], "unknown")], new_size)
    assert ("earlier run" in " ".join(report["notes"])) == (old_size > new_size)


def test_a_job_of_another_size_is_another_job_however_soon_it_follows(tmp_path):
    for rank in range(8):
        write_dump(tmp_path, rank, WAITING, 0, size=8)
    (tmp_path / "comm_lib_trace_rank_7").write_bytes(b"")
    for rank in range(4):
        write_dump(tmp_path, rank, START, 5)
    report = analyze(tmp_path)
    assert (report["summary"], report["world_size"]) == (NO_WAIT, 4)


def test_most_dumps_may_be_those_of_an_earlier_run(tmp_path):
    for rank in range(4):
        write_dump(tmp_path, rank, WAITING if rank else START, 3600 if rank == 3 else 0)
    report = analyze(tmp_path)
    assert ([finding["ranks"] for finding in report["findings"]], report["ranks_reporting"]) == ([[]], 1)


@pytest.mark.parametrize(
    ("written", "timeout", "expected"),
    [(2, 600, []), (2, 1, [("hang", [2])]), (61, 600, [("hang", [2])]), (-(10**8), 600, [("hang", [2])])],
    ids=["just now", "after the timeout", "after the hang limit", "with no usable date"],
)
def test_a_wait_is_a_hang_only_if_it_had_lasted(tmp_path, written, timeout, expected):
    began = -25 * len(START)  # so that the wait begins at 0
    for rank in range(4):
        write_dump(tmp_path, rank, START if rank == 2 else WAITING, began, written, timeout=timeout, gap=25)
    assert found(tmp_path) == expected
    assert ("COLLEXPORT_HANG_AFTER_SECONDS" in analyze(tmp_path)["summary"]) == (not expected)


def test_a_short_wait_is_a_hang_if_the_jobs_calls_had_come_much_faster(tmp_path):
    for rank in range(4):
        write_dump(tmp_path, rank, START if rank == 2 else WAITING, 0, written=2)
    assert found(tmp_path) == [("hang", [2])]


@pytest.mark.parametrize("last", ["0 all_reduce 4", "0 all_reduce 4."])
def test_a_rank_that_was_dumped_before_a_call_began_has_not_missed_it(tmp_path, last):
    calls = [*START, "0 all_reduce 2.", "0 all_reduce 3.", last]
    for rank in range(4):
        write_dump(tmp_path, rank, START if rank == 2 else calls, 0, 0.005 if rank == 2 else 700)
    report = analyze(tmp_path)
    assert [rank for finding in report["findings"] for rank in finding["ranks"]] == []
    notes = [note for note in report["notes"] if not note.startswith("Only the files' dates")]
    assert notes == ["rank 2 was dumped before the rest, and left out."]


def test_a_mismatch_that_the_job_has_outlived_does_not_hide_a_hang(save):
    folder = save([["0 broadcast 1.", *STUCK[0][1:]], *STUCK[1:]])
    assert found(folder) == [("hang", [3]), ("mismatch", [0])]


@pytest.mark.parametrize("pack", [pickle.dumps, as_json])
@pytest.mark.parametrize(
    "name",
    [
        "{}",
        "nccl_trace_rank_{}",
        "job42{}",
        "job41{}",
        "dump_{0}_512{0}",
        "v2.1-{}.json",
        "rank{}_20261225.pkl",
        "dump_{}_attempt_0",
    ],
)
def test_any_prefix_and_both_formats(save, name, pack):
    folder = save(name=name, pack=pack)
    (folder / "stdout_0.log").write_text("step 1\n")
    assert found(folder) == found(folder / name.format(1)) == [("hang", [3])]


def test_two_jobs_in_one_folder_are_told_apart_by_their_prefix(save):
    save(name="old_{}")
    folder = save([START] * 4, name="new_{}")
    assert "Give the prefix" in refusal(folder)
    assert (found(folder / "old_"), found(folder / "new_")) == ([("hang", [3])], [])


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_pickle_loads_no_global(save, tmp_path, protocol):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    refusal(save(pack=lambda content: pickle.dumps({**content, "more": MakesAFolder()}, protocol)))
    assert not (tmp_path / "made").exists()


def test_a_damaged_index_does_not_make_the_unpickler_fill_the_memory():
    with pytest.raises(ValueError, match="damaged"):
        safe_pickle.loads(b"\x80\x02}r\xff\xff\xff\x01.")


@pytest.mark.parametrize(
    ("pack", "cause"),
    [
        (lambda content: b"", "is no input of a known kind"),
        (lambda content: pickle.dumps(content)[:-40], "is cut off"),
        (lambda content: as_json(content)[:-40], "is cut off"),
        (lambda content: as_json({**content, "entries": [7]}), "is damaged .entries.0"),
        (lambda content: as_json({**content, "version": "3.0"}), "format 3.* Upgrade"),
        (lambda content: as_json({**content, "entries": [], "pg_status": {}}), "TORCH_FR_BUFFER_SIZE"),
        (lambda content: pickle.dumps([1, 2]), "is no input of a known kind"),
    ],
)
def test_dumps_that_cannot_be_read_get_one_line(save, pack, cause):
    assert re.search(cause, refusal(save(pack=pack)))


def test_dumps_that_are_too_large(save, monkeypatch):
    monkeypatch.setattr(dump, "MAX_BYTES", 100)
    assert "larger than the limit" in refusal(save())


@pytest.mark.parametrize("rank", range(4))
@pytest.mark.parametrize("length", [0, 300])
def test_one_cut_off_dump_leaves_the_verdict_and_is_mentioned(save, rank, length):
    path = save() / f"trace_{rank}"
    path.write_bytes(path.read_bytes()[:length])
    report = analyze(path.parent)
    assert [finding["ranks"] for finding in report["findings"]] == [[3]]
    assert path.name in report["notes"][-1]


plain = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


@seeded
@given(plain, st.integers(2, 5))
def test_plain_data_loads_whole_or_is_known_to_be_cut_off(content, protocol):
    data = pickle.dumps(content, protocol)
    assert safe_pickle.loads(data) == content
    with pytest.raises(EOFError):
        safe_pickle.loads(data[: len(data) // 2])


@seeded
@given(st.one_of(damaged(pickle.dumps(dump_of(2, STUCK[2]), 2)), damaged(as_json(dump_of(2, STUCK[2])))))
def test_no_damage_gives_a_traceback(save, data):
    (save() / "trace_2").write_bytes(data)
    report_or_none(save([*STUCK[:2], None, STUCK[3]]))


@seeded
@given(st.data(), plain)
def test_no_value_in_any_place_gives_a_traceback(save, data, value):
    holder = content = dump_of(0, STUCK[0])
    while True:
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not isinstance(holder[key], dict | list) or data.draw(st.integers(0, 4)) == 0:
            break
        holder = holder[key]
    holder[key] = value
    (save() / "trace_0").write_bytes(pickle.dumps(content))
    report_or_none(save([None, *STUCK[1:]]))
