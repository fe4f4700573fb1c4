"""Steps and their split on a device."""

import pytest

from collexport.recording.runs import runs_in
from tests.device import machine
from tests.harness import STEPPING

pytestmark = pytest.mark.job


@pytest.mark.alone
@pytest.mark.parametrize(
    ("queue", "least", "most"), [([], 0.2, 0.45), (["ahead=1"], 0, 0.1)], ids=["idle", "hidden"]
)
def test_a_loader_has_a_share_only_while_the_device_is_idle(start, queue, least, most):
    job = start(STEPPING, "plain", "model=0.1", "read=0.05", *queue)
    report = job.wait_for_status(lambda report: report["steps"] and report["steps"]["count"] > 70)
    assert least <= report["steps"]["shares"]["data_loading"] <= most
    (run,) = runs_in(job.folder / "recordings")
    assert {"CUDA", "NCCL", "GPU"} < run.summary.versions.keys()
    assert machine.gpus() or run.summary.versions["GPU"] == ["stand-in"]


@pytest.mark.parallel
def test_each_replay_of_a_graph_with_an_optimizer_is_a_step(start):
    script = """
        import accelerator, collexport, torch
        from collexport.probe.steps import step_log
        collexport.enable()
        accelerator.init()
        optimizer = torch.optim.SGD([weight := torch.nn.Parameter(accelerator.tensor())], foreach=False)
        weight.grad = accelerator.tensor()
        with_optimizer, without = map(accelerator.graph_of, (optimizer.step, lambda: accelerator.work(0.001)))
        before = step_log.count
        for graph in [with_optimizer, without] * 5:
            graph.replay()
        accelerator.leave(steps=step_log.count - before)
    """
    assert start(script, ranks=1).finish() == [{"steps": 5}]
