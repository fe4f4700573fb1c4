"""Finds out whether this process communicates in a way that the kernels do not capture."""

import sys

from collexport.probe.capture.process_groups import GroupRegistry
from collexport.probe.torch_internals import uses_symmetric_memory

# Each has a module, and an attribute of that which is true once it is in use.
_LIBRARIES = {
    "DeepEP": ("deep_ep", "Buffer"),
    "SGLang's NCCL": ("sglang.srt.distributed.device_communicators.pynccl", "PyNcclCommunicator"),
    "Transformer Engine's overlap": ("transformer_engine.pytorch.module.base", "_ub_communicators"),
    "vLLM's NCCL": ("vllm.distributed.device_communicators.pynccl", "PyNcclCommunicator"),
}


def unseen_calls(groups: GroupRegistry) -> list[str]:
    """Returns a name for each such way. It runs none of the libraries' code."""
    found = {name: getattr(sys.modules.get(m), "__dict__", {}).get(a) for name, (m, a) in _LIBRARIES.items()}
    found["symmetric memory"] = uses_symmetric_memory()
    found["a group that torch.distributed did not create"] = groups.has_seen_foreign_group
    return [name for name, is_used in found.items() if is_used]
