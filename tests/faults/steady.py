"""A small job that runs until it is told to stop, and what must hold for it whatever goes wrong around it."""

import json

from tests.harness import wait_for

OWN_CODE = 7
SOURCE = f"""
    import json, sys, time, torch, torch.distributed as dist, collexport
    from pathlib import Path
    collexport.enable()
    dist.init_process_group("gloo")
    rank, steps = dist.get_rank(), int(sys.argv[1])
    torch.manual_seed(rank)
    weights, stop, results, shown = torch.ones(64), torch.zeros(1), [], None
    while not stop.item():
        gradient = torch.sin(weights * torch.randn(64))
        dist.all_reduce(gradient, async_op=True).wait()
        results.append((weights := weights - 0.1 * gradient).sum().item().hex())
        time.sleep(0 if steps else 0.03)
        dist.all_reduce(stop.fill_(len(results) == steps or Path("stop").exists()))
        if (report := collexport.status()) is not shown:
            Path(f"status-{{rank}}.new").write_text(json.dumps((shown := report).to_dict()))
            Path(f"status-{{rank}}.new").replace(f"status-{{rank}}")
    Path(f"result-{{rank}}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
    sys.exit({OWN_CODE})
"""


def start_steady(start, steps=0, source=SOURCE, **options):
    # A short window gives a verdict soon, and a busy machine's jitter is not to be one.
    return start(source, steps, ranks=2, window_seconds=4, min_lost_fraction=0.9, **options)


def wait_for_ranks(job, state, condition=lambda report: True):
    """Until `collexport.status()` gives that on both. Returns rank 0's report. Nobody may be accused."""

    def reports():
        return [json.loads(path.read_text()) for path in sorted(job.folder.glob("status-?"))]

    def check():
        found = reports()
        assert not any(report["findings"] for report in found), found
        return len(found) == 2 and all(r["state"] == state and condition(r) for r in found) and found[0]

    return wait_for(check, lambda: f"{state} in {reports()}\n{job.log}")


def assert_unharmed(start, job):
    """It ends with its own code, and with the results of the bare job."""
    job.tell("stop")
    results = _results(job)
    assert results == _results(start_steady(start, len(results[0]), disabled=1))


def _results(job):
    assert job.wait() == [OWN_CODE] * 2, job.log
    return [json.loads((job.folder / f"result-{rank}.json").read_text()) for rank in range(2)]
