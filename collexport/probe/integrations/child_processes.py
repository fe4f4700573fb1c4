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
def pass_on(current: Callable[[], Settings | None]) -> None:
    """`current` is asked as each worker is made. With None, that worker is left alone."""

    def keywords() -> Keywords | None:
        settings = current()
        return None if settings is None else _keywords(settings)

    def reach_spawned() -> None:
        with contained("reaching spawned workers"):
            # multiprocessing copies this table to each new Process, and pickles it for a spawned one.
            sys.modules["multiprocessing"].current_process()._config["collexport"] = _Legacy(keywords)

    after_import("multiprocessing", reach_spawned)
    after_import("ray.train.torch", lambda: ray_train.reach_workers(keywords))


class _Legacy:
    """Calls `enable()` in the process that unpickles it."""

    def __init__(self, keywords: Callable[[], Keywords | None]) -> None:
        self._keywords = keywords

    def __reduce__(self) -> tuple[Any, ...]:
        keywords = self._keywords()
        return (bool, ()) if keywords is None else (_inherit, (keywords,))


def _inherit(keywords: Keywords) -> object:
    """Returns this process's own legacy, since the table that is being unpickled will replace its table."""
    with contained("reaching spawned workers"):
        sys.modules["collexport"].enable(**keywords)
    return sys.modules["multiprocessing"].current_process()._config.get("collexport")


def _keywords(settings: Settings) -> Keywords:
    """Defaults are left to the worker, which may be on another node; but it cannot tell the job's name."""
    defaults = vars(Settings())
    changed = {name: value for name, value in vars(settings).items() if value != defaults[name]}
    return {name: "" if value is None else value for name, value in changed.items()} | {"job": settings.job}
