"""The manual's recipe for TensorBoard, with tensorboardX, which comes with Ray and has the same writer."""

import re
import struct
from types import SimpleNamespace

import pytest

from tests.harness import ROOT
from tests.simulation.loops import training
from tests.simulation.watching import Watched


def records(data):
    """Each has its length, and a checksum after that and after itself."""
    while data:
        (length,) = struct.unpack_from("<Q", data)
        yield data[12 : 12 + length]
        data = data[16 + length :]


def test_the_recipe_for_tensorboard_writes_each_scalar(framework, tmp_path):
    framework("tensorboardX")
    from tensorboardX import SummaryWriter
    from tensorboardX.proto.event_pb2 import Event

    recipes = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "launchers.md").read_text(), re.DOTALL)
    (recipe,) = [each for each in recipes if "add_scalar" in each]
    report = Watched(training(seconds=5)).last
    with SummaryWriter(str(tmp_path)) as writer:
        exec(recipe, {"collexport": SimpleNamespace(status=lambda: report), "writer": writer, "step": 100})
    (path,) = tmp_path.glob("events.*")
    events = map(Event.FromString, records(path.read_bytes()))
    written = {value.tag: value.simple_value for event in events for value in event.summary.value}
    assert written == pytest.approx(report.scalars())
    assert written["collexport/step_seconds"] == pytest.approx(0.1, rel=0.05)
