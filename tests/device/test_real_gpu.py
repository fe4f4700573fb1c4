"""What the stand-in cannot show: computed results, the overlap of kernels, and NVML's own answers."""

import pytest

from tests.device import machine
from tests.device.test_harmless import both_ways

pytestmark = [pytest.mark.job, pytest.mark.parallel]


@pytest.fixture(autouse=True)
def _only_on_gpu():
    if not machine.gpus():
        pytest.skip("it needs a GPU")


@pytest.mark.parametrize(("wrap", "kernel"), [("ddp", "python"), ("fsdp", "native"), ("compiled", "native")])
def test_a_model_has_the_losses_of_the_bare_job_to_the_last_bit(start, wrap, kernel):
    source = f"""
        import os, torch, torch.distributed as dist, accelerator, collexport, transformer
        collexport.enable()
        torch.use_deterministic_algorithms(True)
        accelerator.init()
        step = transformer.training(transformer.{wrap}, layers=2, width=128, tokens=512)
        losses = [step().item() for _ in range(20)]
        accelerator.leave(losses=losses, graphs=torch._dynamo.utils.counters["stats"]["unique_graphs"])
        if "COLLEXPORT_DISABLED" not in os.environ:
            accelerator.until(lambda: [rank.timing for rank in collexport.status().ranks] == ["device"] * 2)
        dist.barrier()
        dist.destroy_process_group()
    """
    env = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    jobs = [start(source, env=env, **how) for how in ({"disabled": 1}, {"capture": kernel})]
    bare, monitored = (job.finish() for job in jobs)
    assert monitored == bare
    assert bool(bare[0]["graphs"]) == (wrap == "compiled")
    assert bare[0]["losses"][-1] < bare[0]["losses"][0]


OVERLAPPING = """
    import os, time, torch, torch.distributed as dist, accelerator, collexport
    from accelerator import RANK, tensor, until

    def compute():
        has_computed.copy_(data.fill_(1)[:1], non_blocking=True)

    def asynchronous():
        handle = dist.all_reduce(message, async_op=True)
        compute()
        handle.wait()

    def on_a_side_stream():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            dist.all_reduce(message)
        compute()
        torch.cuda.current_stream().wait_stream(side)

    def batched():
        handles = dist.batch_isend_irecv([dist.P2POp(dist.isend if RANK else dist.irecv, message, 1 - RANK)])
        compute()
        for handle in handles:
            handle.wait()

    def overlaps(name, function):
        "Rank 1 joins the call only when rank 0 has computed, or has given up on that."
        torch.cuda.synchronize()
        has_computed.zero_()
        RANK and until(lambda: os.path.exists(name))
        function()
        deadline = time.monotonic() + 2
        until(lambda: has_computed.item() or time.monotonic() > deadline)
        result = bool(has_computed.item())
        open(name, "w").close()
        return result

    collexport.enable()
    accelerator.init()
    data, message, side = tensor(), tensor(), torch.cuda.Stream()
    has_computed = torch.zeros(1, pin_memory=True)
    ways = {way.__name__: way for way in (asynchronous, on_a_side_stream, batched)}
    for way in [*ways.values()] * 3:
        way()
    (graph := accelerator.graph_of(asynchronous)).replay()
    accelerator.leave(**{name: overlaps(name, way) for name, way in (ways | {"graph": graph.replay}).items()})
    torch.cuda.synchronize()
    del graph
    dist.destroy_process_group()
"""


@both_ways
def test_work_overlaps_an_unfinished_call_as_in_the_bare_job(start, capture, env):
    bare, monitored = (start(OVERLAPPING, env=env, **how).finish()[0] for how in ({"disabled": 1}, {}))
    assert monitored == bare
    assert bare["asynchronous"]


def test_nvml_knows_the_gpu_by_the_uuid_that_the_probe_reads(start):
    source = """
        import os, accelerator
        from collexport.agent.gpu_monitor import GpuMonitor
        from collexport.probe.device import runtime
        accelerator.tensor()
        monitor, (uuid, _) = GpuMonitor(), runtime.identify(accelerator.DEVICE.index)
        accelerator.until(lambda: monitor.reading(uuid, os.getpid()))
        accelerator.leave(**monitor.reading(uuid, os.getpid())._asdict())
    """
    (reading,) = start(source, ranks=1).finish()
    assert all(reading[name] > 0 for name in ("megahertz", "celsius", "pcie_width", "pcie_generation"))
