import json
import os
import socket
import stat

import pytest

from collexport.hub.process.file_sd import TargetFile
from collexport.settings import DEFAULT_LISTEN
from tests.harness import wait_for


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def test_it_names_the_port_in_use_for_any_user_and_goes_with_the_hub(tmp_path, listener):
    folder, umask = tmp_path / "new" / "targets", os.umask(0o077)
    try:
        target = TargetFile(str(folder), listener, "127.0.0.1:1")
        (path,) = wait_for(lambda: list(folder.glob("*.json")), "the file")
    finally:
        os.umask(umask)
    assert json.loads(path.read_text()) == [{"targets": [f"127.0.0.1:{listener.getsockname()[1]}"]}]
    assert [stat.S_IMODE(p.stat().st_mode) for p in (path, folder, folder.parent)] == [0o644, 0o755, 0o755]
    assert target.problem is None
    target.remove()
    wait_for(lambda: not list(folder.iterdir()), "the file to go")


def test_a_hub_on_all_addresses_is_named_by_its_host(tmp_path):
    with socket.socket() as unopened:
        unopened.bind(("0.0.0.0", 0))
        target = TargetFile(str(tmp_path), unopened, "0.0.0.0:0")
        (path,) = wait_for(lambda: list(tmp_path.glob("*.json")), "the file")
        assert f'"{socket.gethostname()}:{unopened.getsockname()[1]}"' in path.read_text()
    target.remove()


def test_the_default_address_is_said_to_be_out_of_other_machines_reach(tmp_path, listener):
    target = TargetFile(str(tmp_path), listener, DEFAULT_LISTEN)
    assert "COLLEXPORT_LISTEN=0.0.0.0:10074" in target.problem
    target.remove()


def test_files_of_killed_hubs_are_cleared_away_and_no_others(tmp_path, listener):
    with socket.create_server(("127.0.0.1", 0)) as other:
        neighbour = TargetFile(str(tmp_path), other, "127.0.0.1:0")
    (live,) = wait_for(lambda: list(tmp_path.glob("*.json")), "the file")
    killed = [tmp_path / f"collexport-{host}-port1-uid0.json" for host in (socket.gethostname(), "far")]
    kept = [tmp_path / "collexport-far-port2-uid0.json", tmp_path / "collexport-hubs.json"]
    for path in killed + kept:
        path.write_text("[]")
    for path in (killed[1], kept[1]):
        os.utime(path, (0, 0))
    target = TargetFile(str(tmp_path), listener, "127.0.0.1:0")
    wait_for(lambda: not any(path.exists() for path in killed), "the leftovers to go")
    target.remove()
    wait_for(lambda: set(tmp_path.iterdir()) == {live, *kept}, "just the others to stay")
    neighbour.remove()
