"""Runs `collexport analyze` in this process."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from collexport.cli.main import main

seeded = settings(derandomize=True, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck))


def command(*arguments):
    """The exit code, the output, and the errors without the lines of progress."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        code = main(list(map(str, arguments)))
    return code, out.getvalue(), [line for line in err.getvalue().splitlines() if not line.endswith("%")]


def analyze(*arguments):
    code, out, errors = command("analyze", *arguments, "--json")
    assert not errors
    report = json.loads(out)
    assert code == (1 if report["findings"] else 2 if report["state"] in ("unknown", "failed") else 0)
    return report


def refusal(*arguments):
    code, out, (line,) = command("analyze", *arguments)
    assert (code, out) == (2, "")
    assert "internal error" not in line
    return line


def report_or_none(*arguments):
    """Whatever the input is, it must give a report or one line."""
    code, out, errors = command("analyze", *arguments, "--json")
    if out:
        assert not errors
        return json.loads(out)
    assert (code, len(errors)) == (2, 1)
    assert "internal error" not in errors[0]
    return None


def timeless(report):
    return {
        **report,
        "job": "",
        "generated_at": "",
        "findings": [{**f, "since": ""} for f in report["findings"]],
    }


@st.composite
def damaged(draw, data):
    """With a few bytes changed, added or removed."""
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data) - 1))
        data[at : at + draw(st.integers(0, 3))] = draw(st.binary(max_size=3))
    return bytes(data)
