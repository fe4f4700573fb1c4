"""Starts Python scripts as forks of a process that has imported torch, which saves each some seconds.

A fork has its own arguments, environment, folder, streams and namespaces, and ends as any interpreter does.
It imports collexport itself. What it cannot show is anything that happens before or while torch is imported.
"""

import atexit
import ctypes
import functools
import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

# Modules to preload. Optimizers and DDP import the compiler, which takes as long as torch itself.
COLD = ()
TORCH = ("torch", "torch.distributed")
TRAINING = (*TORCH, "torch._dynamo", "torch.distributed.fsdp")
# By this variable, whose value has 32 characters, a job knows its processes in /proc.
MARK = "JOB_UNDER_TEST"
# Without this variable, a fork leaves out the collections with which Python ends. They take up to a second.
WHOLE_EXIT = "JOB_COLLECTS_AT_EXIT"
# Too late for a fork: the loader, Python and torch read these as they start.
_READ_AT_START = (
    *("LD_", "MALLOC_", "LANG", "LC_", "TZ", "TMPDIR", "PYTHON"),
    *("TORCH", "PYTORCH", "KINETO", "CUDA_VISIBLE", "OMP_", "MKL_", "OPENBLAS_"),
)
# The script then runs in the real `__main__`, with no frame of this file on its stack.
_MAIN = "exec(__import__('tests.fork_server').fork_server.serve())"


def can_fork(command, environment, usual_environment):
    """Whether a fork would do what the command does."""
    folders = environment.get("PYTHONPATH", "").split(os.pathsep)
    _, command = _split(command)
    return (
        command[0] == sys.executable
        and (command[1].endswith(".py") or command[1] == "-m")
        and _read_at_start(environment) == _read_at_start(usual_environment)
        and not any(Path(folder, "sitecustomize.py").exists() for folder in folders)
    )


def fork(command, folder, environment, log, preload):
    server = _server(preload, _read_at_start(environment))
    namespaces, (_, *arguments) = _split(command)
    request = {"arguments": arguments, "folder": str(folder), "environment": environment, "log": str(log)}
    return Fork(command, server.ask(request | {"namespaces": namespaces}), server)


def _split(command):
    """The files of the namespaces that `nsenter --KIND=FILE ...` names, and the command that it is to run."""
    if command[0] != "nsenter":
        return [], command
    end = command.index("--")
    return [option.partition("=")[2] for option in command[1:end] if option != "--wd=."], command[end + 1 :]


class Fork:
    """As much of `subprocess.Popen` as the tests use. It too keeps its id until it has been waited for."""

    def __init__(self, args, pid, server):
        self.args, self.pid, self.returncode, self._server = args, pid, None, server

    def poll(self):
        if self.returncode is None:
            self.returncode = self._server.ask({"reap": self.pid})
        return self.returncode

    def wait(self, timeout=None):
        began = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() > began + timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.02)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class _Server:
    def __init__(self, preload, variables):
        self._lock = threading.Lock()
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._line = ours.makefile("rw")
            self._process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, *preload],
                cwd=Path(__file__).parent.parent,
                env={"PATH": os.environ["PATH"], **dict(variables), MARK: "-" * 32},
                stdin=theirs,
            )
        atexit.register(self._close)

    def ask(self, request):
        with self._lock:
            print(json.dumps(request, default=os.fspath), file=self._line, flush=True)
            answer = self._line.readline()
        assert answer, "the fork server has gone"
        return json.loads(answer)

    def _close(self):
        self._process.kill()
        self._process.wait()


_server = functools.cache(_Server)


def _read_at_start(environment):
    names = {name for name in environment if name.startswith(_READ_AT_START)} - {"PYTHONPATH"}
    return frozenset((name, environment[name]) for name in names)


def serve():
    """Returns only in a fork, with the code that it is to run."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # after Ctrl-C, the tests still wait for their forks
    for module in sys.argv[1:]:
        importlib.import_module(module)
    with socket.socket(fileno=os.dup(0)) as connection, connection.makefile("rw") as line:
        while text := line.readline():
            request = json.loads(text)
            if "reap" in request:
                pid, status = os.waitpid(request["reap"], os.WNOHANG)
                print(json.dumps(os.waitstatus_to_exitcode(status) if pid else None), file=line, flush=True)
            elif os.fork() == 0:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                _show_mark(request["environment"][MARK])
                print(os.getpid(), file=line, flush=True)
                return _become(**request)
    os._exit(0)


def _show_mark(value):
    """/proc/PID/environ shows the memory that the process began with, so the value must go there."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    ctypes.memmove(getenv(MARK.encode()), value.encode(), len(os.environ[MARK]))


def _become(arguments, folder, environment, log, namespaces):
    for path in namespaces:
        with open(path) as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0, path
    if WHOLE_EXIT not in environment:
        atexit.register(gc.freeze)
    with open(os.devnull) as nothing, open(log, "a") as output:
        for number, file in enumerate([nothing, output, output]):
            os.dup2(file.fileno(), number)
    os.chdir(folder)
    os.environ.update(environment)
    sys.modules["torch"].default_generator.seed()
    folders = list(filter(None, environment.get("PYTHONPATH", "").split(os.pathsep)))

    if arguments[0] == "-m":
        sys.argv[:], sys.path[:1] = ["-m", *arguments[2:]], [os.getcwd(), *folders]
        return f"__import__('runpy')._run_module_as_main({arguments[1]!r})"
    script = Path(arguments[0]).absolute()
    sys.argv[:], sys.path[:1] = arguments, [str(script.parent), *folders]
    sys.modules["__main__"].__file__ = str(script)
    return compile(script.read_bytes(), script, "exec")
