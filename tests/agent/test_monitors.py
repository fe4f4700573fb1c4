"""What an agent reads of a GPU, through nvidia-ml-py and a stand-in for the driver, and of Linux."""

import json
import os
import signal
import subprocess
import sys

import pytest

from collexport.agent.process_counters import ProcessCounters
from collexport.protocol.readings import GpuReading, HostReading
from tests.agent.nvml import HEAT, POWER_LIMIT, Nvml
from tests.harness import wait_for

READER = """
import json, sys
from collexport.agent.gpu_monitor import GpuMonitor
monitor = GpuMonitor()
for _ in sys.stdin:
    print(json.dumps(monitor.reading("GPU-1", 4711)), flush=True)
"""


@pytest.fixture
def reader():
    processes = []

    def reader(env):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        processes.append(
            process := subprocess.Popen([sys.executable, "-c", READER], env=os.environ | env, **pipes)
        )

        def read():
            process.stdin.write(b"\n")
            process.stdin.flush()
            fields = json.loads(process.stdout.readline())
            return fields and GpuReading(*fields)

        return read

    yield reader
    for process in processes:
        assert process.communicate()[1] == b""


@pytest.mark.extended
def test_a_gpus_state_and_its_new_errors_are_read_and_what_it_does_not_support_is_unknown(reader, tmp_path):
    nvml = Nvml(tmp_path / "nvml")
    nvml.set("GPU-1", megahertz=1110, reasons=HEAT | POWER_LIMIT, width=-1, pids="4711 99", memory_errors=3)
    read = reader(nvml.variables())
    assert wait_for(read, "a reading") == (1110, 60, ["heat", "its power limit"], None, 5, 1, [])

    for count, values in enumerate([{"xid": 31}, {"xid": 79}, {"memory_errors": 4}], 1):
        nvml.set("GPU-1", **values)
        wait_for(lambda count=count: len(read().errors) == count, "the error")
    assert [error[1:] for error in read().errors] == [
        ["Xid 31", False],
        ["Xid 79, it has fallen off the bus", True],
        ["an uncorrected memory error", True],
    ]
    for xid in (13, 43, 45):
        nvml.set("GPU-1", xid=xid)
        wait_for(lambda xid=xid: f"Xid {xid}" in [text for _, text, _ in read().errors], "the error")
    assert [is_of_hardware for _, _, is_of_hardware in read().errors] == [False, False, True, True]


def test_without_nvml_there_is_no_reading_and_no_error(reader):
    read = reader({})
    assert [read() for _ in range(3)] == [None] * 3


@pytest.mark.parametrize(
    ("cgroup", "cpu", "memory", "throttled"),
    [
        ("0::/pod/job", "pod/cpu.stat", "pod/job/memory.events", "throttled_usec 2000"),
        (
            "3:cpu,cpuacct:/job\n2:memory:/job",
            "cpu/job/cpu.stat",
            "memory/job/memory.oom_control",
            "throttled_time 2000000",
        ),
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_throttling_swapping_and_a_new_oom_kill_are_read(tmp_path, cgroup, cpu, memory, throttled):
    files = {
        "proc/7/cgroup": cgroup,
        "proc/7/stat": "7 (a) b) S 1 7 7 0 -1 0 500 0 40 0",
        "proc/7/status": "Name:\tpython\nVmSwap:\t      8 kB\n",
        f"sys/fs/cgroup/{cpu}": f"nr_throttled 3\n{throttled}\n",
        f"sys/fs/cgroup/{memory}": "oom_kill_disable 0\noom_kill 1\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monitor = ProcessCounters(7, tmp_path)
    assert monitor.read(None, is_gone=False) == HostReading(2_000_000, 40, 8192)
    assert not monitor.read(-signal.SIGKILL, is_gone=True).was_oom_killed

    (tmp_path / "sys/fs/cgroup" / memory).write_text("oom_kill 2\n")
    assert [monitor.read(code, is_gone=True).was_oom_killed for code in (1, -signal.SIGKILL)] == [False, True]
