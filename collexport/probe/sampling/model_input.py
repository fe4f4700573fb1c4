"""Reads from a sampled stack how large the model's input is, so that more work is not taken for a slowdown.

A forward hook could do the same, but it would run on the job's thread and make torch.compile recompile.
"""

from types import FrameType
from typing import Any

import torch

from collexport.probe.torch_internals import MODULE_CALL
from collexport.protocol.events import ModelInput
from collexport.protocol.ring import IS_FREE_THREADED

# Tensors are looked for in this many items of each container, to this depth.
MAX_ITEMS = 16
MAX_DEPTH = 4


def model_input(frame: FrameType | None) -> ModelInput | None:
    """Returns the input of the outermost module, if the stack is in the forward pass of one that trains."""
    outermost = None
    while frame is not None and not IS_FREE_THREADED:  # there, the variables could change under us
        outermost, frame = frame if frame.f_code is MODULE_CALL else outermost, frame.f_back
    if outermost is None:
        return None
    module, *arguments = map(outermost.f_locals.get, ("self", "args", "kwargs"))
    elements = _elements(arguments, MAX_DEPTH)
    return ModelInput(id(module), elements) if elements and vars(module).get("training") else None


def _elements(value: Any, depth: int) -> int:
    """Goes by exact types, since the methods of any other would be the job's own code."""
    if type(value) is torch.Tensor:
        return value.numel()
    if not depth or type(value) not in (dict, list, tuple):
        return 0
    items = list(value.values() if type(value) is dict else value[:MAX_ITEMS])
    return sum(_elements(item, depth - 1) for item in items[:MAX_ITEMS])
