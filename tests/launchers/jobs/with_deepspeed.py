"""A transformer under DeepSpeed's ZeRO, whose stage is the argument. Rank 1 uploads metrics in each step."""

import itertools
import sys
import time
import warnings

import deepspeed
import torch
from steering import ACCELERATOR_SECONDS, is_over, leave_result, upload_metrics
from transformer import Transformer, loss_on_next_batch

import collexport

collexport.enable()

# On CPUs, DeepSpeed would compile an all-reduce for minutes that only inference uses.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
warnings.simplefilter("ignore", FutureWarning)
deepspeed.init_distributed("gloo")
model = Transformer()
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False),
    config={"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": int(sys.argv[1])}},
)
rank, losses = engine.global_rank, []
data = torch.Generator().manual_seed(rank)
for step in itertools.count():
    if is_over(rank, step):
        break
    loss = loss_on_next_batch(engine, data)
    time.sleep(ACCELERATOR_SECONDS)
    engine.backward(loss)
    engine.step()
    losses.append(loss.item())
    if rank == 1:
        upload_metrics()
leave_result(rank, losses=losses, steps=step)
torch.distributed.destroy_process_group()
