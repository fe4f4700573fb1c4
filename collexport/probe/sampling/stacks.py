"""Reads threads' stacks, and classifies what a thread is doing."""

import functools
import gc
import linecache
import os
import re
import sys
import threading
from collections.abc import Callable
from itertools import chain
from operator import methodcaller
from types import CodeType
from typing import Any, NamedTuple

from collexport.probe.capture import call_site
from collexport.probe.capture.call_site import CodeLine, CodeOwner, owner_of, user_line, walk_stack
from collexport.probe.log import as_handled
from collexport.probe.sampling import thread_stats
from collexport.probe.sampling.loops import Loop, innermost_loop
from collexport.probe.sampling.model_input import model_input
from collexport.probe.sampling.progress import ProgressMeter
from collexport.protocol.events import Activity, ModelInput, Stack

MAX_FRAMES = 40
MAX_OTHER_THREADS = 16
# Matched against "path:function" of each frame. The first that matches any frame wins.
_ACTIVITIES: dict[Activity, re.Pattern[str]] = {
    "compiling": re.compile(
        r"/torch/(_dynamo/convert_frame|_inductor/(compile_fx|async_compile|codecache)|utils/cpp_extension)\.py:"
    ),
    "checkpoint": re.compile(
        r"/torch/(serialization\.py:_?(legacy_)?save|distributed/checkpoint/)|/safetensors/.*:save"
        r"|:_?(save|write)_?(\w*_)?(checkpoint|ckpt|pretrained|model|state)\w*$"
    ),
    "data_loading": re.compile(
        r"/torch/utils/data/|-packages/(torchdata|datasets|webdataset|litdata|streaming|nvidia/dali|ray/data)/"
        r"|/accelerate/data_loader\.py:"
    ),
}
# Where torch waits for collectives in C++, out of our sight.
_TORCH_WAITS = re.compile(r"/torch/(autograd/(graph|__init__)\.py|distributed/|futures/|nn/parallel/)")
# Matched against the innermost frame's path and its line of source. CUDA spins in these, so they use a core.
_DEVICE_WAITS = re.compile(r"/torch/(cuda|accelerator)/|\.(item|cpu|tolist|synchronize|replay)\(")
# The `get` of a standard queue blocks within this many frames.
_QUEUE_FRAMES = 5


class CurrentActivity(NamedTuple):
    where: str | None  # the user's line
    activity: Activity | None
    waits_for_queue: bool
    is_in_backward: bool  # autograd's own threads may be doing its work
    model_input: ModelInput | None
    file: str  # the name of the innermost frame's


def current_activity(ident: int) -> CurrentActivity:
    frame = _of_other_threads(sys._current_frames).get(ident)
    stack = list(walk_stack(frame))
    innermost = [code for code, _ in stack[:_QUEUE_FRAMES]]
    path = innermost[0].co_filename if innermost else ""
    return CurrentActivity(
        where=user_line(stack),
        activity=_activity(stack),
        waits_for_queue=_waits_for_queue(innermost),
        is_in_backward="/torch/autograd/" in path,
        model_input=model_input(frame),
        file=os.path.basename(path),
    )


def sample(training_thread: int, meter: ProgressMeter, has_device: bool) -> Stack | None:
    """Returns the training thread's whole stack, which the hub asks for when it suspects a hang."""
    stacks = {i: list(walk_stack(frame)) for i, frame in _of_other_threads(sys._current_frames).items()}
    ident = _thread_to_show(stacks, training_thread)
    if not stacks.get(ident):
        return None

    threads = {thread.ident: thread for thread in threading.enumerate()}
    names = {i: threads[i].name if i in threads else "?" for i in stacks}
    native_ids = {i: thread_stats.native_id_of(threads[i]) or 0 for i in stacks if i in threads}
    stacks = {i: [at for at in own if not _is_of_capture(at[0])] or own for i, own in stacks.items()}
    stack, loops = stacks[ident], {i: innermost_loop(own) for i, own in stacks.items()}
    frames, path = _formatted(stack), stack[0][0].co_filename
    source = linecache.getline(path, stack[0][1] or 0)
    in_torch_wait = bool(_TORCH_WAITS.search(path)) or (
        owner_of(path) is CodeOwner.USER and ".wait()" in source
    )
    is_sleeping = "sleep(" in source
    waits_for_device = has_device and (in_torch_wait or bool(_DEVICE_WAITS.search(path + source)))

    ours = {i for i in stacks if names[i].startswith("collexport")}
    idle = {native_ids[i] for i in native_ids if i in ours or loops[i] is Loop.POLLING}
    used = (
        thread_stats.scheduling(native_ids[ident]) if ident in native_ids else thread_stats.SchedulerStats()
    )
    others = sorted(stacks.keys() - ours - {ident}, key=lambda i: (not _runs_users_code(stacks[i]), names[i]))
    error = _of_other_threads(sys._current_exceptions).get(ident)
    return Stack(
        thread=names[ident],
        frames=frames,
        where=user_line(stack),
        activity=_activity(stack),
        in_torch_wait=in_torch_wait,
        awake_ns=used.cpu_ns + used.run_queue_ns,
        is_working=meter.has_worked(
            frames,
            used,
            idle,
            loops[ident],
            is_sleeping=is_sleeping,
            waits_for_device=waits_for_device,
        ),
        is_polling=loops[ident] is Loop.POLLING or (is_sleeping and loops[ident] is not Loop.BOUNDED),
        waits_for_device=waits_for_device,
        handling=as_handled(error[1] if isinstance(error, tuple) else error),  # a tuple before Python 3.12
        other_threads=[(names[i], _formatted(stacks[i])) for i in others[:MAX_OTHER_THREADS]],
    )


def _thread_to_show(stacks: dict[int, list[CodeLine]], training_thread: int) -> int:
    # If that thread only waits for others, show the first of them that runs the user's code.
    if training_thread not in stacks or any(_is_thread_join(code) for code, _ in stacks[training_thread][:2]):
        others = (i for i, stack in stacks.items() if i != training_thread and user_line(stack))
        return next(others, training_thread)
    if not _runs_users_code(
        stacks[training_thread]
    ):  # Ray imports the job on one thread, and trains on another
        return next((i for i, stack in stacks.items() if _runs_users_code(stack)), training_thread)
    return training_thread


def _formatted(stack: list[CodeLine]) -> list[str]:
    return [call_site.format_frame(code.co_filename, at, code.co_name) for code, at in stack[:MAX_FRAMES]][
        ::-1
    ]


def _activity(stack: list[CodeLine]) -> Activity | None:
    found = {_activity_at(code.co_filename, code.co_name) for code, _ in stack}
    return next((activity for activity in _ACTIVITIES if activity in found), None)


@functools.lru_cache(maxsize=4096)
def _activity_at(path: str, function: str) -> Activity | None:
    return next((name for name, pattern in _ACTIVITIES.items() if pattern.search(f"{path}:{function}")), None)


def _waits_for_queue(innermost: list[CodeType]) -> bool:
    """A `get` that reads or unpickles an item does not count, as its queue was not empty."""
    is_blocked = bool(innermost) and innermost[0].co_name in ("wait", "select")
    getters = (os.path.basename(code.co_filename) for code in innermost if code.co_name == "get")
    return is_blocked and any(name in ("queue.py", "queues.py") for name in getters)


def _runs_users_code(stack: list[CodeLine]) -> bool:
    return any(owner_of(code.co_filename) is CodeOwner.USER for code, _ in stack)


def _is_of_capture(code: CodeType) -> bool:
    owner = owner_of(code.co_filename)
    return owner is CodeOwner.US or (owner is CodeOwner.TORCH and code.co_name == "redispatch")


def _is_thread_join(code: CodeType) -> bool:
    return os.path.basename(code.co_filename) == "threading.py" and code.co_name == "join"


def _of_other_threads(read: Callable[[], dict[int, Any]]) -> dict[int, Any]:
    """Returns each other thread's frame or exception. Do not keep them: a frame keeps its tensors alive."""
    # A collection during `_current_frames` can deadlock Python 3.11. All calls are made from C, so
    # that no other thread can run, and see or change the collector's state, between them.
    call = methodcaller("__call__")
    steps = {True: (gc.disable, read, gc.enable), False: (tuple, read)}
    chosen = chain.from_iterable(map(steps.__getitem__, map(call, [gc.isenabled])))
    values: dict[int, Any] = list(map(call, chosen))[1]
    values.pop(threading.get_ident(), None)
    return values
