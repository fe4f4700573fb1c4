"""A training job whose steps have planted parts: `stepping.py LOOP [PART=SECONDS ...]`.

LOOP is `plain`, `trainer`, `lightning` or `deepspeed`. Two batches make a step. The file `parts` replaces the
parts while the job runs. Each rank writes the time of each step, and of each part in it, to `times-RANK`.
"""

import contextlib
import functools
import gc
import itertools
import json
import os
import sys
import time
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist

import collexport

RANK, ACCUMULATED, EPOCH_STEPS, SAVE_EVERY = int(os.environ["RANK"]), 2, 25, 10
ON_DEVICE = "ON_STAND_IN" in os.environ or torch.cuda.is_available()
if ON_DEVICE:
    import accelerator

    os.environ["LOCAL_RANK"] = str(accelerator.DEVICE.index)
    # The stand-in moves no data, so the ranks could not compare their models.
    DDP = torch.nn.parallel.DistributedDataParallel
    DDP.__init__ = functools.partialmethod(DDP.__init__, init_sync=False)
else:
    os.environ["LOCAL_RANK"] = str(RANK)
DEVICE = accelerator.DEVICE if ON_DEVICE else torch.device("cpu")
parts, spent = {}, Counter()
times = open(f"times-{RANK}", "w", buffering=1)  # noqa: SIM115
heap, ends = [], []
gc_credit = [0.0]  # by how much the collections so far have exceeded their planted time


def read_parts():
    words = Path("parts").read_text().split() if Path("parts").exists() else sys.argv[2:]
    parts.clear()
    parts.update({"model": 0.06}, **{name: float(value) for name, value in (w.split("=") for w in words)})


@contextlib.contextmanager
def timed(name):
    began = time.monotonic()
    yield
    spent[name] += time.monotonic() - began


def spin(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        pass


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return EPOCH_STEPS * ACCUMULATED * dist.get_world_size() if "epoch" in parts else 10**6

    def __getitem__(self, index):
        if torch.utils.data.get_worker_info():
            read_parts()
        with timed("data_loading"):
            time.sleep(parts.get("read", 0) / ACCUMULATED)
            spin(parts.get("decode", 0) / ACCUMULATED)
        return {"x": torch.ones(int(16 * parts.get("length", 1)), 16)}


def loader(is_sharded=True):
    options = {"num_workers": int(parts.get("workers", "epoch" in parts))}
    options["persistent_workers"] = "persistent" in parts
    options["worker_init_fn"] = lambda _: time.sleep(parts.get("epoch", 0))
    samples = Samples()
    sampler = torch.utils.data.DistributedSampler(samples, shuffle=False) if is_sharded else None
    return torch.utils.data.DataLoader(samples, sampler=sampler, **options)


class Model(torch.nn.Module):
    """On a CPU, a sleep stands for the accelerator."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(16, device=DEVICE))
        self.bias = torch.nn.Parameter(torch.ones(16, device=DEVICE))

    def forward(self, x):
        seconds = parts["model"] * len(x[0]) / 16 / ACCUMULATED
        with timed("compute" if ON_DEVICE else "blocked"):
            accelerator.work(seconds) if ON_DEVICE else time.sleep(seconds)
        if ON_DEVICE and "ahead" not in parts:
            with timed("compute"):
                torch.cuda.current_stream().synchronize()
        return {"loss": (x.to(DEVICE, non_blocking=True) * self.weight + self.bias).sum()}

    def optimizer(self):
        return torch.optim.AdamW([{"params": [self.weight]}, {"params": [self.bias]}], foreach=False)


def save_checkpoint(seconds):
    time.sleep(seconds)


def end_step(step):
    if not heap:  # so that a collection takes a few milliseconds
        gc.freeze()
        heap.extend([] for _ in range(100_000))
    with timed("checkpoint"):
        save_checkpoint(SAVE_EVERY * parts.get("save", 0) * (step % SAVE_EVERY == 0))
    with timed("blocked"):
        time.sleep(parts.get("upload", 0) + parts.get("late", 0) * RANK)
    with timed("compute"):
        spin(parts.get("spin", 0))
    with timed("gc"):
        while gc_credit[0] < 0:
            began = time.monotonic()
            gc.collect()
            gc_credit[0] += time.monotonic() - began
    gc_credit[0] -= parts.get("gc", 0)
    print(json.dumps({"time": time.monotonic(), **spent}), file=times)
    spent.clear()
    read_parts()


def batches():
    source = loader()
    while True:
        yield from source


def plain():
    model = torch.nn.parallel.DistributedDataParallel(Model())
    optimizer, source = model.module.optimizer(), batches()
    for step in itertools.count():
        for number in range(ACCUMULATED):
            with model.no_sync() if number < ACCUMULATED - 1 else contextlib.nullcontext():
                model(**next(source))["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        if "ahead" in parts:  # the host may queue one step beyond the device's
            ends.append(torch.cuda.current_stream().record_event())
            len(ends) > 1 and ends.pop(0).synchronize()
        end_step(step)


def trainer():
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Steering(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            end_step(state.global_step)

    arguments = TrainingArguments(
        "output",
        use_cpu=not ON_DEVICE,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=ACCUMULATED,
        max_steps=10**6,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    model = Model()
    optimizers = model.optimizer(), None
    Trainer(model, arguments, train_dataset=Samples(), callbacks=[Steering()], optimizers=optimizers).train()


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return self.model.optimizer()

        def on_train_batch_end(self, outputs, batch, index):
            if index % ACCUMULATED == ACCUMULATED - 1:
                end_step(self.global_step)

    if ON_DEVICE:  # the stand-in moves no data
        lightning.pytorch.strategies.DDPStrategy.broadcast = lambda self, value, src=0: value
    size, os.environ["LOCAL_RANK"] = dist.get_world_size(), str(RANK)
    lightning.Trainer(
        accelerator=DEVICE.type,
        devices=[(rank + 1) % torch.cuda.device_count() for rank in range(size)] if ON_DEVICE else size,
        strategy="ddp",
        accumulate_grad_batches=ACCUMULATED,
        max_epochs=-1,
        barebones=True,
    ).fit(Module(), loader())


def deepspeed():
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": ACCUMULATED,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
    }
    model = Model()
    engine, source = (
        deepspeed.initialize(model=model, optimizer=model.optimizer(), config=config)[0],
        batches(),
    )
    for step in itertools.count():
        for _ in range(ACCUMULATED):
            engine.backward(engine(**next(source))["loss"])
            engine.step()
        end_step(step)


collexport.enable()
read_parts()
accelerator.init() if ON_DEVICE else dist.init_process_group("gloo")
globals()[sys.argv[1]]()
