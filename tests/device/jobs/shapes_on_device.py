"""The shapes of training jobs on a device. Each takes a tensor, and returns a function that queues a step."""

import accelerator
import torch
import torch.distributed as dist
from accelerator import DEVICE, RANK, SIZE

STEP_SECONDS, LAYERS, MICROBATCHES = 0.12, 4, 8
slowness = 1.0
hang_once = False


def compute(share):
    """Queue that share of a step's work."""
    global hang_once
    accelerator.work(3600 if hang_once else slowness * STEP_SECONDS * share)
    hang_once = False


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(context, batch):
        compute(1 / LAYERS / 3)
        return batch.clone()

    @staticmethod
    def backward(context, gradient):
        compute(2 / LAYERS / 3)
        return gradient


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(256, device=DEVICE))

    def forward(self, batch):
        return Kernel.apply(batch * self.weight)


def layers():
    return torch.nn.Sequential(*(Layer() for _ in range(LAYERS)))


def sync(data):
    def step():
        compute(1)
        dist.all_reduce(data)

    return step


def item(data):
    """The host waits for the device before it makes the call."""

    def step():
        compute(1)
        data[0].item()
        dist.all_reduce(data)

    return step


def overlapped(data):
    def step():
        compute(2 / 3)
        handle = dist.all_reduce(data, async_op=True)
        compute(1 / 3)
        handle.wait()

    return step


def tensor_parallel(data):
    def step():
        for _ in range(4 * LAYERS):
            compute(1 / 4 / LAYERS)
            dist.all_reduce(data)

    return step


def mesh(data):
    """Tensor-parallel pairs, which are data-parallel."""
    groups = dist.init_device_mesh("cuda", (SIZE // 2, 2), mesh_dim_names=("dp", "tp"))

    def step():
        for name in ["tp"] * (LAYERS - 1) + ["dp"]:
            compute(1 / LAYERS)
            dist.all_reduce(data, group=groups[name].get_group())

    return step


def exchange(*messages):
    """Sends and receives in one batch, but for those whose peer does not exist."""
    batch = [dist.P2POp(op, data, peer) for op, data, peer in messages if 0 <= peer < SIZE]
    for handle in dist.batch_isend_irecv(batch) if batch else ():
        handle.wait()


def ring(data):
    def step():
        compute(1)
        exchange((dist.isend, data, (RANK + 1) % SIZE), (dist.irecv, data.clone(), (RANK - 1) % SIZE))

    return step


def gpipe(data):
    def step():
        for direction in (1, -1):
            for _ in range(LAYERS):
                if 0 <= RANK - direction < SIZE:
                    dist.recv(data, RANK - direction)
                compute(1 / LAYERS / 2)
                if 0 <= RANK + direction < SIZE:
                    dist.send(data, RANK + direction)

    return step


def pipeline(data):
    """One forward, one backward, with the batches of messages that Megatron makes."""
    send_on, send_back = ((dist.isend, data, RANK + by) for by in (1, -1))
    take_input, take_gradient = ((dist.irecv, data.clone(), RANK + by) for by in (-1, 1))
    ahead, share = SIZE - 1 - RANK, 1 / (MICROBATCHES + SIZE - 1)

    def step():
        for _ in range(ahead):
            exchange(take_input)
            compute(share / 3)
            exchange(send_on)
        exchange(take_input)
        for left in reversed(range(MICROBATCHES - ahead)):
            compute(share / 3)
            exchange(send_on, take_gradient)
            compute(share * 2 / 3)
            exchange(send_back, *[take_input] * bool(left))
        for _ in range(ahead):
            exchange(take_gradient)
            compute(share * 2 / 3)
            exchange(send_back)
        dist.all_reduce(data)  # the gradients' norm

    return step


def ddp(data):
    model = torch.nn.parallel.DistributedDataParallel(layers(), init_sync=False, bucket_cap_mb=0.001)
    return lambda: model(data).sum().backward()


def fsdp(data):
    from torch.distributed.fsdp import fully_shard

    model, ranks = layers(), dist.init_device_mesh("cuda", (SIZE,))
    for module in (*model, model):
        fully_shard(module, mesh=ranks)
    return lambda: model(data).sum().backward()
