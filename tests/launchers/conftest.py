import importlib.util

import pytest

from tests.launchers.watching import ENVIRONMENT
from tests.requirements import missing_requirement


@pytest.fixture
def launch(start, tmp_path):
    """`start`, with the frameworks offline. A hub that takes the job for a failure outstays the test."""

    def launch(*arguments, **options):
        defaults = {"ranks": 1, "window_seconds": 10, "linger_seconds": 1000}
        return start(*arguments, env=ENVIRONMENT | {"HOME": str(tmp_path)}, **defaults | options)

    return launch


@pytest.fixture
def framework():
    """Requires packages, without importing them. In CI a missing one is a failure."""

    def framework(*names):
        if missing := [name for name in names if importlib.util.find_spec(name) is None]:
            reason = f"{missing[0]} is not installed: pip install '.[frameworks]'"
            missing_requirement(reason)

    return framework
