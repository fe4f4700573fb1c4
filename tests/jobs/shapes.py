"""Real four-rank jobs of each shape. Each returns its step. Sleeping stands for an accelerator's work."""

import time
from itertools import pairwise

import torch
import torch.distributed as dist
from any_torch import all_gather_single
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

WIDTH = 64
BATCH = 8
ACCELERATOR_SECONDS = 0.12


class Layer(nn.Module):
    slowness = 1.0  # of this rank

    def __init__(self, seconds):
        super().__init__()
        self.up, self.down, self.seconds = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), seconds

    def forward(self, x):
        time.sleep(self.seconds * Layer.slowness)
        return x + self.down(self.up(x).relu())


def _layers(count):
    return nn.Sequential(*(Layer(ACCELERATOR_SECONDS / count) for _ in range(count)))


def _training(model, after_backward=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, foreach=False)

    def step():
        optimizer.zero_grad()
        model(torch.randn(BATCH, WIDTH)).square().mean().backward()
        after_backward()
        optimizer.step()

    return step


def _split(layer, mesh):
    return parallelize_module(layer, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def _average(model, group):
    local = [p.grad.to_local() if hasattr(p.grad, "to_local") else p.grad for p in model.parameters()]
    dist.all_reduce(torch.cat([grad.flatten() for grad in local]), group=group)


def ddp():
    return _training(nn.parallel.DistributedDataParallel(_layers(3)))


def buckets():
    return _training(nn.parallel.DistributedDataParallel(_layers(3), bucket_cap_mb=0.03))


def fsdp():
    model, mesh = _layers(3), init_device_mesh("cpu", (4,))
    for layer in model:
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    for layer, following in pairwise(model):
        layer.set_modules_to_forward_prefetch([following])
    return _training(model)


def overlapped():
    """Each layer's result is gathered while the next is at work."""
    model = _layers(3)
    works = []

    def gather(module, inputs, output):
        works.append(all_gather_single(torch.empty(4 * BATCH, WIDTH), output.detach(), async_op=True))

    def finish():
        works.extend(dist.all_reduce(layer.up.weight.grad, async_op=True) for layer in model)
        while works:
            works.pop(0).wait()

    for layer in model:
        layer.register_forward_hook(gather)
    return _training(model, finish)


def tp_dp():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = nn.Sequential(*(_split(layer, mesh["tp"]) for layer in _layers(2)))
    return _training(model, lambda: _average(model, mesh["dp"].get_group()))


def _pipeline(stages, other):
    mesh = init_device_mesh("cpu", (stages, 4 // stages), mesh_dim_names=("pp", other))
    number, microbatches = mesh["pp"].get_local_rank(), 4
    layer = Layer(1.5 * ACCELERATOR_SECONDS / (microbatches + stages - 1))
    if other == "tp":  # by hand, since a pipeline sends plain tensors
        layer.register_forward_hook(
            lambda *_: dist.all_reduce(torch.ones(WIDTH), group=mesh["tp"].get_group())
        )
    stage = PipelineStage(layer, number, stages, torch.device("cpu"), group=mesh["pp"].get_group())
    schedule = Schedule1F1B(stage, microbatches, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1e-3)

    def step():
        optimizer.zero_grad()
        batch = torch.randn(BATCH, WIDTH)
        schedule.step(*[batch] * (number == 0), target=batch if number == stages - 1 else None)
        if other == "dp" and stages < 4:
            _average(layer, mesh["dp"].get_group())
        if other == "tp":
            dist.all_reduce(torch.ones(1))  # the gradients' norm
        optimizer.step()

    return step


def pp():
    return _pipeline(4, "dp")


def pp_dp():
    return _pipeline(2, "dp")


def pp_tp():
    return _pipeline(2, "tp")
