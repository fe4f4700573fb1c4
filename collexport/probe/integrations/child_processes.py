"""Passes `enable()` on to the workers that this process starts, if they do not run the line themselves.

A spawned process skips whatever is under `if __name__ == "__main__"`, and Ray's run only one function.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from collexport.probe.integrations import ray_train
from collexport.probe.integrations.import_hook import after_import
from collexport.probe.log import contained
from collexport.settings import Settings

Keywords = dict[str, Any]


@functools.cache
def enable_in_children(current: Callable[[], Settings | None]) -> None:
    """Calls `current` whenever a worker is created. If it returns None, that worker is not monitored."""

    def keywords() -> Keywords | None:
        """Defaults are left to the worker, which may be on another node, but cannot tell the job's name."""
        if (settings := current()) is None:
            return None
        defaults = vars(Settings())
        changed = {name: value for name, value in vars(settings).items() if value != defaults[name]}
        changed["job"] = settings.job
        return {name: "" if value is None else value for name, value in changed.items()}

    def enable_in_spawned() -> None:
        with contained("reaching spawned workers"):
            _process_config()["collexport"] = _InheritedSettings(keywords)

    after_import("multiprocessing", enable_in_spawned)
    after_import("ray.train.torch", lambda: ray_train.enable_in_workers(keywords))


class _InheritedSettings:
    """Calls `enable()` in the process that unpickles it."""

    def __init__(self, keywords: Callable[[], Keywords | None]) -> None:
        self._keywords = keywords

    def __reduce__(self) -> tuple[Any, ...]:
        keywords = self._keywords()
        return (bool, ()) if keywords is None else (_inherit, (keywords,))


def _inherit(keywords: Keywords) -> object:
    """Returns this process's own entry, since the table that is being unpickled will replace its table."""
    with contained("reaching spawned workers"):
        sys.modules["collexport"].enable(**keywords)
    return _process_config().get("collexport")


def _process_config() -> Any:
    """multiprocessing copies this table to each new Process, and pickles it for a spawned one."""
    return sys.modules["multiprocessing"].current_process()._config
