import pytest

from collexport.native.free_memory import free_bytes

MACHINE = {"proc/meminfo": "MemTotal: 90 kB\nMemAvailable:    50 kB\n"}
SLURM = {
    "proc/self/cgroup": "0::/job/step\n",
    "sys/fs/cgroup/job/step/memory.max": "max\n",
    "sys/fs/cgroup/job/step/memory.stat": "anon 100\nshmem 0\n",
    "sys/fs/cgroup/job/memory.max": "9000\n",
    "sys/fs/cgroup/job/memory.stat": "anon 2000\nfile 6000\nshmem 1000\n",
}
OLD_CONTAINER = {
    "proc/self/cgroup": "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "4000\n",
    "sys/fs/cgroup/memory/memory.stat": "total_rss 3000\ntotal_shmem 500\n",
}


@pytest.mark.parametrize(
    ("files", "expected"), [({"proc/self/cgroup": "0::/\n"}, 51200), (SLURM, 6000), (OLD_CONTAINER, 500)]
)
def test_the_tightest_limit_counts_and_the_page_cache_does_not(tmp_path, files, expected):
    for name, text in (MACHINE | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_bytes(tmp_path) == expected
