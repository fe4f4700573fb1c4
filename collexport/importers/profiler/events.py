"""Sorts a trace's events by what they show, and keeps of each only what is needed."""

import functools
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from collexport.protocol.events import SECOND_NS, Activity

# An event that is longer, or further from the first one, has a damaged time.
MAX_SPAN_NS = 7 * 86_400 * SECOND_NS

HostWork = Activity | Literal["sleep", "loader_queue", "gc"]
_KEPT_ARGUMENTS = (
    *("Collective name", "In msg nelems", "dtype", "Input Dims", "Input type", "correlation", "Seq"),
    *("Process Group Name", "Process Group ID", "Process Group Description", "Process Group Ranks"),
    *("Dst Rank", "Src Rank"),
)
# The first pattern that a host event's name matches gives its kind. Those of Python need `with_stack=True`.
_KINDS = {
    "step": r"ProfilerStep#\d{1,15}$",
    "optimizer": r"Optimizer\.step#",
    "call": r"(?:nccl|nccl2|nccl-lazy|gloo):",
    "parameters": r"record_param_comms$",
    "issue": r"c10d::",
    "sync": r"aten::(?:item|_local_scalar_dense|is_nonzero)$|<built-in function _cuda_synchronize>",
    "operator": r"aten::",
    "loader_queue": r"enumerate\(DataLoader\)#_\w*MultiProcessing",
    "data_loading": r"enumerate\(DataLoader\)#",
    "gc": r"Python GC$|<built-in function collect>",
    "sleep": r"<built-in function sleep>",
    "checkpoint": r".*torch/(?:serialization|distributed/checkpoint/state_dict_saver)\.py\(\d+\): save$",
    "compiling": r".*\(dynamo_timed\)$",
}
_KIND = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _KINDS.items()))
_LAUNCHES = ("cuda_runtime", "cuda_driver", "Runtime")


class Span(NamedTuple):
    begin_ns: int
    end_ns: int
    thread: str  # or the stream of a kernel
    name: str
    arguments: Mapping[str, Any]


class TraceEvents:
    """Times count from the first event."""

    def __init__(self) -> None:
        self.origin_ns: int | None = None
        self.spans = defaultdict[str, list[Span]](list)  # by kind; NCCL's kernels are of the kind `nccl`
        # These kinds have millions of events, so only their numbers are kept.
        self.operators = defaultdict[str, "array[int]"](lambda: array("q"))  # beginning and end, by thread
        self.kernels = array("q")  # beginning, end and correlation
        self.launches = defaultdict[str, "array[int]"](lambda: array("q"))  # correlation and time, by thread
        self._kind_of: Callable[[str, str], str | None] = functools.lru_cache(maxsize=2**16)(_kind_of)

    def add(self, event: Any) -> None:
        """An event that is not as Kineto writes them is left out."""
        try:
            if event["ph"] == "X" and (kind := self._kind_of(event.get("cat", ""), event["name"])):
                self._add(kind, event)
        except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError):
            pass

    def _add(self, kind: str, event: Mapping[str, Any]) -> None:
        if not (abs(event["ts"]) < 2**62 and 0 <= event["dur"] < MAX_SPAN_NS // 1000):
            return
        begin_ns, thread = int(event["ts"] * 1000), str(event.get("tid"))
        if self.origin_ns is None:
            self.origin_ns = begin_ns
        if abs(begin_ns := begin_ns - self.origin_ns) > MAX_SPAN_NS:
            return
        end_ns, arguments = begin_ns + int(event["dur"] * 1000), event.get("args", {})
        if kind == "operator":
            self.operators[thread].fromlist([begin_ns, end_ns])
        elif kind == "launch":
            self.launches[thread].fromlist([arguments["correlation"], begin_ns])
        elif kind == "kernel":
            self.kernels.fromlist([begin_ns, end_ns, arguments.get("correlation", -1)])
        elif arguments.get("Collective name") != "wait":
            names = _KEPT_ARGUMENTS if kind in ("nccl", "call", "parameters") else ()
            kept = {name: arguments[name] for name in names if name in arguments}
            self.spans[kind].append(Span(begin_ns, end_ns, thread, event["name"][:200], kept))


def _kind_of(category: str, name: str) -> str | None:
    if category.lower() == "kernel":
        return "nccl" if re.search("nccl|rccl", name) else "kernel"
    if category in _LAUNCHES:
        return "launch" if "Launch" in name else None
    # The GPU's annotations repeat those of the host.
    match = None if category.startswith("gpu_") else _KIND.match(name[:1000])
    return match.lastgroup if match else None
