"""How steps are counted, and what a sample sees of the model and its loader."""

import sys

import pytest
import torch

from collexport.probe.sampling.loaders import Loaders
from collexport.probe.sampling.model_input import model_input
from collexport.probe.steps import OptimizerSteps, StepLog
from collexport.probe.torch_patches import watch_loader_workers
from tests.harness import wait_for


@pytest.fixture
def log():
    log = StepLog()
    counter = OptimizerSteps(log.note_optimizer_step)
    yield log
    counter.remove()


def sgd(groups=1):
    return torch.optim.SGD([{"params": [torch.nn.Parameter(torch.ones(1))]} for _ in range(groups)])


def test_several_optimizers_make_one_step(log):
    optimizers = [sgd(), sgd()]
    for optimizer in optimizers * 3:
        optimizer.step()
    assert [end.number for end in log.take()] == [0, 1, 2]


def test_an_optimizer_that_steps_for_each_part_of_the_model_makes_one_step(log):
    """DeepSpeed's ZeRO does this."""
    optimizer = sgd(groups=3)
    for group in optimizer.param_groups * 4:
        optimizer.param_groups = [group]
        optimizer.step()
    assert log.count == 4


def test_once_a_loop_ends_its_steps_itself_its_optimizer_is_not_counted(log):
    optimizer = sgd()
    for _ in range(3):
        optimizer.step()
        log.note_manual_step()
    optimizer.step()
    assert [end.number for end in log.take()] == [0, 1, 2]


def test_a_compiled_optimizer_is_counted_and_compiles_no_more_than_without_us():
    def graphs_in_five_steps():
        torch._dynamo.reset()
        graphs, optimizer = [], torch.optim.Adam([weight := torch.nn.Parameter(torch.ones(2))])

        @torch.compile(backend=lambda graph, inputs: graphs.append(len(graph.graph.nodes)) or graph)
        def step():
            (weight * 2).sum().backward()
            optimizer.step()

        for _ in range(5):
            step()
        return graphs, weight.tolist()

    bare, log = graphs_in_five_steps(), StepLog()
    counter = OptimizerSteps(log.note_optimizer_step)
    try:
        assert (graphs_in_five_steps(), log.count) == (bare, 5)
    finally:
        counter.remove()


def test_the_input_is_that_of_the_outermost_module_while_it_trains():
    class Inner(torch.nn.Module):
        def forward(self, x):
            return model_input(sys._getframe())

    class Outer(torch.nn.Module):
        def forward(self, batch, mask):
            return Inner()(mask)

    model, arguments = Outer(), {"batch": {"ids": [torch.ones(2, 8)], "name": "x"}, "mask": torch.ones(8)}
    assert model(**arguments) == (id(model), 24)
    assert model.eval()(**arguments) is None
    assert model_input(sys._getframe()) is None


class Gated(torch.utils.data.IterableDataset):
    def __init__(self):
        self.gate = torch.multiprocessing.Event()

    def __iter__(self):
        while self.gate.wait():
            yield 0


@pytest.mark.job
def test_a_loaders_workers_are_busy_until_its_queue_is_full_and_end_with_it(monkeypatch):
    signals = torch.utils.data._utils.signal_handling
    monkeypatch.setattr(signals, "_set_worker_pids", signals._set_worker_pids)
    watch_loader_workers((loaders := Loaders()).note_start)
    iterator = iter(torch.utils.data.DataLoader(data := Gated(), num_workers=2))
    workers = iterator._workers
    assert (len(loaders.take_starts()), loaders.busy_share()) == (1, 1)
    data.gate.set()
    wait_for(lambda: loaders.busy_share() == 0, "the queue to fill")
    del iterator
    assert (loaders.busy_share(), [worker.is_alive() for worker in workers]) == (None, [False, False])
