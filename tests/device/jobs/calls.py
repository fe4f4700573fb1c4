"""Each kind of call, for two ranks. A function makes its calls, and waits for them on the current stream."""

import accelerator
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from accelerator import DEVICE, RANK, tensor

OTHER = 1 - RANK


def synchronous():
    dist.all_reduce(tensor())


def on_a_side_stream(streams=[]):  # noqa: B006
    streams += [] if streams else [torch.Stream(DEVICE)]
    main = torch.accelerator.current_stream(DEVICE.index)
    streams[0].wait_stream(main)
    with streams[0]:
        dist.all_reduce(data := tensor())
    main.wait_stream(streams[0])
    return data


def asynchronous():
    dist.all_reduce(tensor(), async_op=True).wait()


def functionally():
    functional.wait_tensor(functional.all_reduce(tensor(), "sum", dist.group.WORLD))


def functionally_together():
    """Compiled code may wait for several at once, from torch 2.15 on."""
    reduced = torch.ops._c10d_functional.all_reduce(tensor(), "sum", dist.group.WORLD.group_name)
    if hasattr(torch.ops._c10d_functional, "wait_tensors"):
        torch.ops._c10d_functional.wait_tensors([tensor(), reduced])
    else:
        torch.ops._c10d_functional.wait_tensor(reduced)


def coalesced():
    with dist._coalescing_manager(async_ops=True) as manager:
        dist.all_reduce(tensor())
        dist.all_reduce(tensor())
    manager.wait()


def batched():
    messages = [dist.P2POp(dist.isend, tensor(), OTHER), dist.P2POp(dist.irecv, tensor(), OTHER)]
    for work in dist.batch_isend_irecv(messages):
        work.wait()


def message():
    dist.send(tensor(), OTHER) if RANK else dist.recv(tensor(), OTHER)


def overlapped():
    """It is long over when the stream waits for it."""
    work = dist.all_reduce(tensor(), async_op=True)
    accelerator.work(0.3)
    work.wait()


WAITED_FOR = [
    synchronous,
    on_a_side_stream,
    asynchronous,
    functionally,
    functionally_together,
    coalesced,
    batched,
    message,
]
