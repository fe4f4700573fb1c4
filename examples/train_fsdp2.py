"""torchrun --nproc-per-node 4 examples/train_fsdp2.py --hoarding-rank 3"""

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformer import Transformer, train

import collexport


def shard(model: Transformer) -> Transformer:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model


if __name__ == "__main__":
    collexport.enable()
    train(shard)
