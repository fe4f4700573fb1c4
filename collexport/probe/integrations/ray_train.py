"""Integrates with Ray Train, without importing it. It was checked on Ray 2.61."""

import functools
import os
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from collexport.probe.capture.call_site import CodeOwner, owner_of, walk_stack
from collexport.probe.log import contained
from collexport.settings import MAX_NAME_LENGTH, Settings

_WORKER_SCRIPT = "default_worker"
_CONTEXT_MODULE = "ray.train.v2._internal.execution.context"


def enable_in_workers(keywords: Callable[[], dict[str, Any] | None]) -> None:
    """Patches the driver so that each TorchTrainer's function begins with `enable(**keywords())`."""
    with contained("reaching Ray's workers"):
        trainer = sys.modules["ray.train.torch"].TorchTrainer
        init = trainer.__init__

        @functools.wraps(init)
        def init_and_enable(self: object, /, *args: Any, **kwargs: Any) -> None:
            if (given := keywords()) is not None:
                given.pop("node", None)
                if args and callable(args[0]):
                    args = (_enabling(args[0], given), *args[1:])
                elif callable(function := kwargs.get("train_loop_per_worker")):
                    kwargs["train_loop_per_worker"] = _enabling(function, given)
            init(self, *args, **kwargs)

        trainer.__init__ = init_and_enable


def _enabling(function: Callable[..., Any], keywords: dict[str, Any]) -> Callable[..., Any]:
    # Ray pickles this by value. It uses none of our globals, so a worker without collexport still trains.
    @functools.wraps(function, updated=())
    def enable_and_train(*args: Any, **kwargs: Any) -> Any:
        try:
            __import__("collexport").enable(**keywords)
        except Exception as error:
            logger = __import__("logging").getLogger("collexport")
            logger.warning(
                "collexport: this worker is not monitored (%s). Install the driver's version.", error
            )
        return function(*args, **kwargs)

    return enable_and_train


def with_job_name(settings: Settings) -> Settings:
    """All workers run one script of Ray's, so there the job is named after the train function's file."""
    if settings.job != _WORKER_SCRIPT:
        return settings
    paths = [code.co_filename for code, _ in walk_stack(sys._getframe())]
    own = [path for path in paths if owner_of(path) is CodeOwner.USER]
    name = os.path.basename(own[-1]).removesuffix(".py") if own else settings.job
    return replace(settings, job=name[:MAX_NAME_LENGTH])


def is_worker() -> bool:
    """Ray kills its workers once it has destroyed their group, however the training went."""
    return _runner() is not None


def train_function_error() -> BaseException | None:
    """Returns what ended the train function. Ray catches it, and destroys the group from another thread."""
    runner = _runner()
    try:
        if (error := runner.get_error()) is not None:
            cause: BaseException = getattr(error, "_base_exc", error)
            return cause
        if runner.is_running() and runner._thread is not threading.current_thread():
            return SystemExit(128 + signal.SIGTERM)
    except AttributeError:  # no worker, or another version
        pass
    return None


def _runner() -> Any:
    context = getattr(sys.modules.get(_CONTEXT_MODULE), "_train_context", None)
    return getattr(getattr(context, "execution_context", None), "training_thread_runner", None)
