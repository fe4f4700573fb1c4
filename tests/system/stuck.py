"""What the tests of stuck jobs share. Their jobs mark lines with `# NAME`, for `line_of`."""

from tests.harness import verdict

PRELUDE = """
        import ctypes, datetime, os, signal, sys, threading, time
        import torch, torch.distributed as dist, collexport
        from pathlib import Path

        def until(word):
            while not Path(word).exists():
                time.sleep(0.05)

        def steps(count, group=None):
            for _ in range(count):
                dist.all_reduce(torch.ones(4), group=group)  # STEP

        collexport.enable()
        timeout = datetime.timedelta(seconds=float(os.environ.get("TIMEOUT", 1800)))
        dist.init_process_group("gloo", timeout=timeout)
        rank, size = dist.get_rank(), dist.get_world_size()
        while collexport.status().ranks_reporting < size and not os.environ.get("AT_ONCE"):
            time.sleep(0.05)
"""
END = """
        dist.barrier()
        until("stop")
        dist.destroy_process_group()
"""


def line_of(job, mark):
    lines = (job.folder / "job.py").read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if line.endswith(f"# {mark}")]
    return f"job.py:{number} "


def only_finding(job, kind, ranks, logged=True):
    """The first report with a finding must have just this one, and the log must get it once."""
    report = job.wait_for_status(lambda report: report["findings"])
    assert [found[:2] for found in verdict(report)] == [(kind, ranks)], report["findings"]
    (finding,) = report["findings"]
    if logged:
        job.wait_for_log(f"Fix: {finding['remedy']}")
        (said,) = job.said()
        assert said[:20] == finding["summary"][:20]
    return finding | {"state": report["state"]}
