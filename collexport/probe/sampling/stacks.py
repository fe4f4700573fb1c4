"""Reads threads' stacks, and classifies what a thread is doing."""

import functools
import gc
import linecache
import os
import re
import sys
import threading
from itertools import chain
from operator import methodcaller
from types import CodeType, FrameType

from collexport.probe.capture import call_site
from collexport.probe.capture.call_site import CodeLine, CodeOwner, owner_of, user_line, walk_stack
from collexport.probe.sampling import thread_stats
from collexport.protocol.events import Activity, Stack

MAX_FRAMES = 40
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
# The `get` of a standard queue blocks within this many frames.
_QUEUE_FRAMES = 5


def current_activity(ident: int) -> tuple[str | None, Activity | None, bool]:
    """Returns the user's line that a thread is at, its activity, and whether it waits on an empty queue."""
    stack = list(walk_stack(_frames().get(ident)))
    return user_line(stack), _activity(stack), _waits_for_queue([code for code, _ in stack[:_QUEUE_FRAMES]])


def sample(training_thread: int) -> Stack | None:
    """Returns the training thread's whole stack, which the hub asks for when it suspects a hang."""
    stacks = {ident: list(walk_stack(frame)) for ident, frame in _frames().items()}
    ident = training_thread
    # If that thread only waits for others, show the first of them that runs the user's code.
    if ident not in stacks or any(_is_thread_join(code) for code, _ in stacks[ident][:2]):
        others = (i for i, stack in stacks.items() if i != training_thread and user_line(stack))
        ident = next(others, ident)
    elif not _runs_users_code(stacks[ident]):  # Ray imports the job on one thread, and trains on another
        ident = next((i for i, stack in stacks.items() if _runs_users_code(stack)), ident)
    if not stacks.get(ident):
        return None

    stack = stacks[ident]
    shown = [(code, line) for code, line in stack if not _is_of_capture(code)] or stack
    path, line = shown[0][0].co_filename, shown[0][1]
    thread = next((thread for thread in threading.enumerate() if thread.ident == ident), None)
    native_id = thread and thread_stats.native_id_of(thread)
    used = thread_stats.scheduling(native_id) if native_id else thread_stats.SchedulerStats()
    frames = [call_site.format_frame(code.co_filename, at, code.co_name) for code, at in shown[:MAX_FRAMES]]
    return Stack(
        thread=thread.name if thread else "?",
        frames=frames[::-1],
        where=user_line(stack),
        activity=_activity(shown),
        in_torch_wait=bool(_TORCH_WAITS.search(path))
        or (owner_of(path) is CodeOwner.USER and ".wait()" in linecache.getline(path, line or 0)),
        awake_ns=used.cpu_ns + used.run_queue_ns,
    )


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


def _frames() -> dict[int, FrameType]:
    """Returns each other thread's frame. Do not keep them: a frame keeps its tensors alive."""
    # A collection during `_current_frames` can deadlock Python 3.11. All calls are made from C, so
    # that no other thread can run, and see or change the collector's state, between them.
    call = methodcaller("__call__")
    steps = {True: (gc.disable, sys._current_frames, gc.enable), False: (tuple, sys._current_frames)}
    chosen = chain.from_iterable(map(steps.__getitem__, map(call, [gc.isenabled])))
    frames: dict[int, FrameType] = list(map(call, chosen))[1]
    del frames[threading.get_ident()]
    return frames
