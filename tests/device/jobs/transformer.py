"""A transformer that really learns, which only a GPU can run."""

import torch
import torch.distributed as dist
from accelerator import DEVICE, RANK
from torch.distributed.fsdp import fully_shard


def ddp(model):
    return torch.nn.parallel.DistributedDataParallel(model)


def fsdp(model):
    for module in (*model, model):
        fully_shard(module)
    return model


def compiled(model):
    """torch.compile then makes CUDA graphs of its own. `Module.compile` would skip a layer of torch's."""
    model[0] = torch.compile(model[0], mode="reduce-overhead")
    return ddp(model)


def training(wrap, layers, width, tokens):
    """Returns a function that queues a step, and returns its loss averaged over the ranks."""
    torch.manual_seed(0)
    options = {"dropout": 0, "batch_first": True, "device": DEVICE}
    blocks = [
        torch.nn.TransformerEncoderLayer(width, width // 64, 4 * width, **options) for _ in range(layers)
    ]
    model = wrap(torch.nn.Sequential(*blocks))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    torch.manual_seed(1 + RANK)
    batch, target = torch.randn(2, 16, tokens // 16, width, device=DEVICE)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.mse_loss(model(batch), target)
        loss.backward()
        optimizer.step()
        dist.all_reduce(loss := loss.detach(), dist.ReduceOp.AVG)
        return loss

    return step
