"""Takes the stacks of a rank's threads with py-spy, which needs neither the GIL nor the rank's help."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sysconfig
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import monotonic_ns
from typing import Any

from collexport import processes
from collexport.protocol.events import MAIN_THREAD, SECOND_NS
from collexport.protocol.readings import ThreadDump, ThreadStack

# py-spy holds the rank's threads while it reads them, so each dump doubles the pause before the next.
FIRST_PAUSE_NS, MAX_PAUSE_NS = 10 * SECOND_NS, 600 * SECOND_NS
LIMIT_SECONDS = 10
MAX_THREADS, MAX_FRAMES, MAX_FRAME_LENGTH = 16, 60, 200
_NO_PTRACE = "ptrace is not allowed here. It needs CAP_SYS_PTRACE, or kernel.yama.ptrace_scope=0"
_NOT_THE_USERS = (
    "-packages/",
    sysconfig.get_path("stdlib") + "/",
    f"{Path(__file__).parents[1]}/",
    "<frozen",
)
_one_at_a_time = threading.Lock()


class ThreadDumper:
    def __init__(self, pid: int, on_taken: Callable[[], None]) -> None:
        self.latest = ThreadDump()
        self.is_unsent = False
        self._pid = pid
        self._on_taken = on_taken
        self._due_ns, self._pause_ns = 0, FIRST_PAUSE_NS

    def begin(self, now_ns: int) -> None:
        if now_ns >= self._due_ns:
            self._due_ns, self._pause_ns = now_ns + self._pause_ns, min(2 * self._pause_ns, MAX_PAUSE_NS)
            threading.Thread(target=self._run, args=(asyncio.get_running_loop(),), daemon=True).start()

    def take_unsent(self) -> ThreadDump | None:
        was_unsent, self.is_unsent = self.is_unsent, False
        return self.latest if was_unsent else None

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        with _one_at_a_time:
            self.latest, self.is_unsent = dump_threads(self._pid), True
        with suppress(RuntimeError):  # The loop has ended.
            loop.call_soon_threadsafe(self._on_taken)


def dump_threads(pid: int) -> ThreadDump:
    taken_ns = monotonic_ns()
    folders = [
        sysconfig.get_path("scripts"),
        sysconfig.get_path("scripts", "posix_user"),
        *os.get_exec_path(),
    ]
    if (py_spy := shutil.which("py-spy", path=os.pathsep.join(folders))) is None:
        return ThreadDump(taken_ns, problem="py-spy is not installed")
    if (states := set(processes.thread_states(pid))) & {"T", "t"}:
        return ThreadDump(taken_ns, problem="its process is stopped, by a signal or a debugger")
    # Native frames need all threads to stop. One that the kernel holds would not, and would block the rest.
    for option in ["--native"] * ("D" not in states) + ["--nonblocking"]:
        # `timeout` ends it even if this process is killed meanwhile.
        command = [
            "timeout",
            "-s",
            "KILL",
            str(LIMIT_SECONDS),
            py_spy,
            "dump",
            "--json",
            option,
            f"--pid={pid}",
        ]
        try:
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
            if done.returncode in (-signal.SIGKILL, 128 + signal.SIGKILL) and option == "--native":
                os.kill(pid, signal.SIGCONT)  # It may have left its SIGSTOP behind.
        except OSError as error:
            return ThreadDump(taken_ns, problem=f"py-spy could not be run: {error}")
        with suppress(LookupError, TypeError, ValueError):
            return ThreadDump(taken_ns, _stacks(json.loads(done.stdout)))
    said = done.stderr.decode(errors="replace").strip()
    if "permission denied" in said.lower() or "not permitted" in said:
        return ThreadDump(taken_ns, problem=_NO_PTRACE)
    reason = (said.splitlines() or [f"exit code {done.returncode}"])[0]
    return ThreadDump(taken_ns, problem=f"py-spy has failed: {reason[:MAX_FRAME_LENGTH]}")


def _stacks(threads: list[dict[str, Any]]) -> list[ThreadStack]:
    """The thread that holds the GIL comes first, then the main one. Our own are left out."""
    stacks = [
        _stack(thread) for thread in threads if not (thread["thread_name"] or "").startswith("collexport")
    ]
    return sorted(stacks, key=lambda s: (not s.holds_gil, s.name != MAIN_THREAD, not s.where))[:MAX_THREADS]


def _stack(thread: dict[str, Any]) -> ThreadStack:
    frames = [frame for frame in thread["frames"] if not frame["name"].startswith("0x")]
    of_user = (f for f in frames if not f["module"] and not any(s in f["filename"] for s in _NOT_THE_USERS))
    return ThreadStack(
        name=thread["thread_name"] or f"thread {thread['os_thread_id']}",
        frames=list(map(_formatted, frames[:MAX_FRAMES]))[::-1],
        where=next(map(_formatted, of_user), None),
        native_call=frames[0]["name"][:MAX_FRAME_LENGTH] if frames and frames[0]["module"] else None,
        holds_gil=thread["owns_gil"],
    )


def _formatted(frame: dict[str, Any]) -> str:
    line = f":{frame['line']}" if frame["line"] else ""
    return f"{os.path.basename(frame['filename'])}{line} in {frame['name']}"[:MAX_FRAME_LENGTH]
