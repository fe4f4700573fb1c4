"""A small causal transformer, its data and its training loop, shared by the examples.

The model learns to continue arithmetic sequences, so there is nothing to download.
"""

import argparse
import time
from collections import deque
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

VOCABULARY = 64
LENGTH = 16


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, width: int = 32, heads: int = 4, depth: int = 2) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Embedding(LENGTH, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY, bias=False))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.tokens(tokens) + self.positions.weight))


def loss_on_next_batch(model: nn.Module, data: torch.Generator, size: int = 8) -> torch.Tensor:
    first = torch.randint(VOCABULARY, (size, 1), generator=data)
    stride = torch.randint(1, 4, (size, 1), generator=data)
    tokens = (first + stride * torch.arange(LENGTH + 1)) % VOCABULARY
    return nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def keep_records(history: deque[list[dict[str, object]]]) -> None:
    """The planted fault: bookkeeping that refers to itself, which only the garbage collector can free."""
    records: list[dict[str, object]] = [{} for _ in range(20_000)]
    for record in records:
        record["batch"] = records
    history.append(records)


def train(parallelize: Callable[[Transformer], nn.Module]) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--hoarding-rank", type=int, help="a rank that keeps many cyclic objects")
    parser.add_argument("--accelerator-seconds", type=float, default=0.05, help="sleep that stands for a GPU")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = parallelize(Transformer())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    data = torch.Generator().manual_seed(rank)
    history: deque[list[dict[str, object]]] = deque(maxlen=40)

    for step in range(options.steps):
        loss = loss_on_next_batch(model, data)
        time.sleep(options.accelerator_seconds)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == options.hoarding_rank:
            keep_records(history)
        if rank == 0 and step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    dist.destroy_process_group()
