"""The mapping of a device's clock, on simulated events."""

import random

import pytest

from collexport.probe.device.event_times import DeviceClock
from collexport.protocol.events import MILLISECOND_NS, SECOND_NS


@pytest.mark.parametrize("drift", [-80e-6, 0, 80e-6])
def test_the_error_stays_small_and_within_the_uncertainty_for_hours(drift):
    """The host is always far ahead, and looks every 25 ms or so."""
    clock, chance, true_ns, errors = DeviceClock(), random.Random(0), SECOND_NS, []
    while true_ns < 2 * 3600 * SECOND_NS:
        true_ns += chance.randrange(200 * MILLISECOND_NS)
        device_ns = int(true_ns * (1 + drift)) - 10**15
        before_ns = chance.randrange(25 * MILLISECOND_NS)
        clock.note(
            device_ns, true_ns - SECOND_NS, true_ns - before_ns, true_ns - before_ns + 25 * MILLISECOND_NS
        )
        errors.append(clock.host_ns(device_ns) - true_ns)
        assert -1 <= errors[-1] <= clock.uncertainty_ns
    assert sum(errors) / len(errors) < 2 * MILLISECOND_NS


@pytest.mark.parametrize("jump_ns", [-3600 * SECOND_NS, 3600 * SECOND_NS])
def test_a_jump_of_the_devices_clock_is_followed_at_once(jump_ns):
    clock = DeviceClock()
    for true_ns, device_ns in [(SECOND_NS, 0), (2 * SECOND_NS, SECOND_NS + jump_ns)]:
        clock.note(device_ns, true_ns - 1000, true_ns - 1000, true_ns + 1000)
        assert clock.host_ns(device_ns) == true_ns + 1000
