"""The example transformer with a planted fault. The test steers it through files in its folder."""

import argparse
import itertools
import json
import sys
import time
from collections import deque
from pathlib import Path

import collexport

parser = argparse.ArgumentParser()
parser.add_argument("--parallel", default="ddp", choices=["ddp", "buckets", "fsdp"])
parser.add_argument("--fault", default="none")
parser.add_argument("--culprit", type=int, default=2)
parser.add_argument("--sleep", type=float, default=0.05)
parser.add_argument("--width", type=int, default=32)
parser.add_argument("--steps", type=int)
options = parser.parse_args()
collexport.enable()

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from train_fsdp2 import shard  # noqa: E402
from transformer import Transformer, keep_records, loss_on_next_batch  # noqa: E402

history = deque(maxlen=40)


def hoard(rank, step):
    if rank == options.culprit:
        keep_records(history)


def none(rank, step):
    pass


dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = Transformer(options.width)
if options.parallel == "fsdp":
    model = shard(model)
else:
    buckets = {"bucket_cap_mb": 0.02} if options.parallel == "buckets" else {}
    model = torch.nn.parallel.DistributedDataParallel(model, **buckets)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
data = torch.Generator().manual_seed(rank)
fault, last_step, losses = globals()[options.fault], Path("last-step"), []

for step in itertools.count():
    if rank == 0 and step == 0:
        Path("first-step").write_text(str(time.time()))
    if rank == 0 and Path("stop").exists() and not last_step.exists():
        Path("last-step.new").write_text(str(step + 3))
        Path("last-step.new").rename(last_step)
    if step == (int(last_step.read_text()) if last_step.exists() else options.steps):
        break
    loss = loss_on_next_batch(model, data)
    time.sleep(options.sleep)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item().hex())
    if not Path("cure").exists():
        fault(rank, step)

result = {"losses": losses, "status": collexport.status().to_dict(), "modules": sorted(sys.modules)}
Path(f"result-{rank}.json").write_text(json.dumps(result))
dist.destroy_process_group()
