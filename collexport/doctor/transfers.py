"""Runs doctor's test transfers through the backend. Any of them may hang, so the caller sets a timeout."""

import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from collexport.doctor.launcher_env import Launch

# This is far beyond our own timeouts, because NCCL aborts the process when its timeout passes.
BACKEND_TIMEOUT = timedelta(hours=1)
PINGS = 20
# Messages grow until one takes this long, so that a slow link is not kept busy for minutes.
SIZES = [2**power for power in range(16, 25, 2)]
# Only these are long enough to show the full speed of a link of 400 Gbit/s.
LARGE_SIZES = [2**26, 2**28]
ENOUGH_SECONDS = 0.2
REPEATS = 2
SUMMED_VALUES = 2**14


def default_backend() -> str:
    return "nccl" if dist.is_nccl_available() and torch.cuda.is_available() else "gloo"


class Transfers:
    def __init__(self, launch: Launch, backend: str) -> None:
        self._rank, self._size, self._backend = launch.rank, launch.size, backend
        gpu = launch.local_rank % max(1, torch.cuda.device_count())
        self._device = torch.device("cuda", gpu) if backend == "nccl" else torch.device("cpu")
        self.shifts = 0  # how far the token has come

    def connect(self, store: Any) -> None:
        self._select_device()
        dist.init_process_group(self._backend, None, BACKEND_TIMEOUT, self._size, self._rank, store)
        # NCCL connects only now. The tensor is tiny, so that a later step names a link that drops large ones.
        dist.all_reduce(value := self._tensor([0]))
        value.item()

    def pass_token(self) -> bool:
        """Pass each rank's token round the ring. An isend and then an irecv would deadlock on NCCL."""
        self._select_device()
        token, is_right = self._tensor([self._rank]), True
        while self._size > 1 and self.shifts < self._size:
            arrived = self._tensor([-1])
            self._exchange(
                dist.P2POp(dist.isend, token, (self._rank + 1) % self._size),
                dist.P2POp(dist.irecv, arrived, (self._rank - 1) % self._size),
            )
            token, self.shifts = arrived, self.shifts + 1
            is_right &= token.item() == (self._rank - self.shifts) % self._size
        return is_right

    def check_all_reduce(self, ranks: Sequence[int] | None) -> bool:
        """Return whether an all-reduce among `ranks`, or among all ranks, gives the right sum."""
        self._select_device()
        group = None if ranks is None else dist.new_group(list(ranks), BACKEND_TIMEOUT)
        if self._rank not in (members := ranks or range(self._size)):
            return True
        pattern = torch.arange(1, SUMMED_VALUES + 1, device=self._device)
        dist.all_reduce(values := pattern * (self._rank + 1), group=group)
        return torch.equal(values, pattern * sum(rank + 1 for rank in members))

    def measure(self, destination: int, is_thorough: bool) -> tuple[float, float, float]:
        """Return the link's latency, and its most and least bytes per second. `destination` must `echo`."""
        self._select_device()
        latency = min(self._time_message(destination, 1) for _ in range(PINGS)) / 2
        for nbytes in SIZES + LARGE_SIZES * is_thorough:
            if (seconds := self._time_message(destination, nbytes)) > ENOUGH_SECONDS:
                break
        repeats = REPEATS if seconds < 5 * ENOUGH_SECONDS else 0
        times = [seconds, *(self._time_message(destination, nbytes) for _ in range(repeats))]
        self._p2p(dist.isend, self._tensor([0]), destination)
        return latency, nbytes / min(times), nbytes / max(times)

    def echo(self, source: int) -> None:
        self._select_device()
        size = self._tensor([0])
        while nbytes := int(self._p2p(dist.irecv, size, source).item()):
            message = torch.zeros(nbytes, dtype=torch.uint8, device=self._device)
            self._p2p(dist.isend, size, source)
            self._p2p(dist.irecv, message, source)
            self._p2p(dist.isend, size, source)

    def _time_message(self, destination: int, nbytes: int) -> float:
        """Time one message, from when the receiver is ready until it has confirmed the receipt."""
        size, message = self._tensor([nbytes]), torch.zeros(nbytes, dtype=torch.uint8, device=self._device)
        self._p2p(dist.isend, size, destination)
        self._p2p(dist.irecv, size, destination)
        began = time.perf_counter()
        self._p2p(dist.isend, message, destination)
        self._p2p(dist.irecv, size, destination)
        return time.perf_counter() - began

    def _p2p(self, operation: Callable[..., Any], tensor: torch.Tensor, peer: int) -> torch.Tensor:
        self._exchange(dist.P2POp(operation, tensor, peer))
        return tensor

    def _exchange(self, *operations: dist.P2POp) -> None:
        for work in dist.batch_isend_irecv(list(operations)):
            work.wait()
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _tensor(self, values: list[int]) -> torch.Tensor:
        return torch.tensor(values, device=self._device)

    def _select_device(self) -> None:
        """The current CUDA device is set per thread, and each step runs on a new thread."""
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
