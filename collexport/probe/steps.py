"""Counts the job's training steps, by its optimizers or by its calls of `collexport.step()`.

`import collexport` loads this module, so it must not import torch.
"""

import weakref
from collections import deque
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from collexport.protocol.events import StepEnd

# At most this many times wait for a batch. The oldest are dropped, but the steps' numbers stay right.
MAX_UNSENT = 1024
# No optimizer works through more parts of a model in one step.
MAX_PARTS = 4096


class OptimizerSteps:
    """Calls a function once in each step, however many calls of `Optimizer.step` make up that step.

    Wrappers and subclasses step inside their own step. A job may have several optimizers, and not even
    equally many on each rank. DeepSpeed steps one optimizer for each part of the model in turn. So a new
    step is one in which an optimizer comes to the same parameters again.
    """

    def __init__(self, on_step: Callable[[], None]) -> None:
        from collexport.probe.torch_patches import watch_optimizers

        self._on_step = on_step
        self._is_in_step = False
        self._stepped = weakref.WeakKeyDictionary[Any, set[int]]()  # the id of each part's first parameter
        self._hooks = watch_optimizers(self._before, self._after)

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _before(self) -> None:
        self._is_in_step = True

    def _after(self, optimizer: Any) -> None:
        if self._is_in_step:
            self._is_in_step = False
            part = id(next((group["params"][0] for group in optimizer.param_groups if group["params"]), None))
            parts = self._stepped.get(optimizer, ())
            if not self._stepped or part in parts or len(parts) >= MAX_PARTS:
                self._stepped.clear()
                self._on_step()
            self._stepped.setdefault(optimizer, set()).add(part)


class StepLog:
    """Notes when each step has ended."""

    def __init__(self) -> None:
        self.count = 0
        self._is_manual = False
        self._ends: deque[StepEnd] = deque(maxlen=MAX_UNSENT)

    def note_optimizer_step(self) -> None:
        if not self._is_manual:
            self._end_step()

    def note_manual_step(self) -> None:
        if self._is_manual or not self.count:  # otherwise an optimizer has counted this step
            self._end_step()
        self._is_manual = True

    def take(self) -> list[StepEnd]:
        return [self._ends.popleft() for _ in range(len(self._ends))]

    def _end_step(self) -> None:
        self._ends.append(StepEnd(self.count, monotonic_ns()))
        self.count += 1


step_log = StepLog()


def step() -> None:
    """End a step of a loop that has no torch optimizer. From then on, optimizers are not counted."""
    step_log.note_manual_step()
