"""What the scripts here share: their data, their faults, and how the test tells them to end."""

import json
import time
from pathlib import Path

import torch
from transformer import LENGTH, VOCABULARY

ACCELERATOR_SECONDS = 0.08
FAULT_SECONDS = 0.1


class Sequences(torch.utils.data.Dataset):
    """Arithmetic sequences, as in the examples. Reading a batch of 8 takes `seconds`."""

    def __init__(self, seconds=0.0, size=100_000):
        self.seconds, self.size = seconds, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if self.seconds:
            time.sleep(self.seconds / 8)
        return (index // 3 + (1 + index % 3) * torch.arange(LENGTH + 1)) % VOCABULARY


def loss_of(model, tokens):
    return torch.nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def upload_metrics():
    time.sleep(FAULT_SECONDS)


def is_over(rank, step, word="stop"):
    """True at the same step on all ranks, soon after the test has said `word`. It adds no collective."""
    last_step = Path(f"{word}-step")
    if rank == 0 and Path(word).exists() and not last_step.exists():
        Path(f"{word}-step.new").write_text(str(step + 4))
        Path(f"{word}-step.new").rename(last_step)
    return last_step.exists() and step >= int(last_step.read_text())


def leave_result(rank, **result):
    Path(f"result-{rank}.json").write_text(json.dumps(result))
