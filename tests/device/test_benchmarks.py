"""Each benchmark for a GPU runs to its last line. Its figures are not judged."""

import pytest

from tests.benchmarking import output_of

pytestmark = [pytest.mark.job, pytest.mark.parallel, pytest.mark.usefixtures("start")]


def test_the_overhead_is_measured(native_cache):
    assert output_of("device --rounds 1 --repeats 1", native_cache).count("\n| python | ") == 2


def test_the_verdicts_are_measured(native_cache):
    one_case = "--modes eager --kernels native --shapes tensor_parallel --faults gc"
    output = output_of(f"device_verdicts {one_case} --healthy-seconds 6 --seconds 3", native_cache)
    assert "stuck_host: right" in output
