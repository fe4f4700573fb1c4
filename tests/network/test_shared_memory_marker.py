from concurrent.futures import ThreadPoolExecutor

import pytest

from collexport.protocol import shared_memory_marker
from collexport.protocol.shared_memory_marker import NodeMarker


@pytest.fixture(autouse=True)
def memory(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_memory_marker, "SHARED_MEMORY", str(tmp_path))
    return tmp_path


def test_all_who_come_at_once_read_one_token_and_the_last_to_leave_removes_it(memory):
    with ThreadPoolExecutor(16) as threads:
        last, *others = threads.map(lambda _: NodeMarker(), range(64))
    assert {mark.token for mark in others} == {last.token} != {""}
    for mark in others:
        mark.release()
    assert len([*memory.iterdir()]) == 1
    last.release()
    assert [*memory.iterdir()] == []


def test_what_a_killed_rank_leaves_is_swept(memory):
    NodeMarker().abandon()
    shared_memory_marker.sweep()
    assert [*memory.iterdir()] == []


def test_without_shared_memory_there_is_no_token(monkeypatch, memory):
    monkeypatch.setattr(shared_memory_marker, "SHARED_MEMORY", str(memory / "missing"))
    assert NodeMarker().token == ""
