"""What the hooks say of calls on a device."""

import pytest

pytestmark = [pytest.mark.job, pytest.mark.parallel, pytest.mark.usefixtures("capture")]

PRELUDE = """
        import time, torch, torch.distributed as dist, accelerator, calls, collexport
        from accelerator import RANK, work
        from collexport.probe.device.timer import timer

        def until(condition):
            while not condition():
                time.sleep(0.01)

        def until_seen_queued():
            "Only then is it sure that a wait holds up the device, however little is known of its clock."
            queued_ns = time.monotonic_ns()
            until(lambda: timer.until_ns > queued_ns)

        starts, ends = [], []
        collexport.hooks.register_collective_start_hook(starts.append)
        collexport.hooks.register_collective_end_hook(ends.append)
        accelerator.init()
"""


def test_a_call_lasts_from_the_devices_arrival_to_its_end(start):
    source = """
        result = {}
        for call in calls.WAITED_FOR:
            starts.clear(), ends.clear()
            call()  # NCCL connects
            until(lambda: len(starts) == len(ends) == 1 + (call is calls.batched))
            starts.clear(), ends.clear()
            with accelerator.queued_at_once():
                calls.synchronous()  # from here on the devices are in step
                work(0.01 + 0.2 * RANK)
                call()
            until(lambda: len(starts) == len(ends) == 2 + (call is calls.batched))
            result[call.__name__] = [status.duration for status in ends[1:]]
        accelerator.leave(**result)
        dist.destroy_process_group()
    """
    early, late = start(PRELUDE + source).finish()
    assert len(early) == 7
    for kind, durations in early.items():
        assert None not in durations + late[kind], kind
        assert min(durations) > 100 > max(late[kind]), kind


@pytest.mark.usefixtures("only_simulated")
def test_durations_are_the_planted_ones_also_an_hour_into_the_clock(start):
    source = """
        result = []
        for hour in range(2):
            for planted in (0.3, 20):
                accelerator.native.set_transfer(planted / 1000)
                for call in calls.WAITED_FOR:
                    starts.clear(), ends.clear()
                    torch.accelerator.synchronize()
                    with accelerator.queued_at_once():
                        calls.synchronous()
                        call()
                        until_seen_queued()
                    until(lambda: len(starts) == len(ends) == 2 + (call is calls.batched))
                    result += [(call.__name__, planted, status.duration) for status in ends[1:]]
            accelerator.native.skip(3600)
        accelerator.leave(durations=result)
    """
    for result in start(PRELUDE + source).finish():
        assert len(result["durations"]) == 32
        for kind, planted, measured in result["durations"]:
            assert measured == pytest.approx(planted, rel=0.05), kind


@pytest.mark.usefixtures("only_simulated")
def test_an_end_hook_waits_for_the_device_and_an_end_that_was_not_seen_is_unknown(start, capture):
    source = """
        with accelerator.queued_at_once():
            for call in [*calls.WAITED_FOR, calls.overlapped]:
                call()
            until_seen_queued()
            until(lambda: len(starts) == 9)
            assert not ends
        until(lambda: len(ends) == 9)
        accelerator.leave(overlapped=ends[-1].duration)
    """
    for result in start(PRELUDE + source).finish():
        # Only the native kernel can find the backend's stream.
        assert result["overlapped"] == (pytest.approx(2, rel=0.05) if capture == "native" else None)


def test_each_of_ddps_buckets_gets_its_end(start):
    source = """
        import training
        step = training.ddp(accelerator.tensor())
        for _ in range(4):
            step()
        dist.broadcast(accelerator.tensor()[:7], 0)  # the last call

        def reduced(statuses):
            return sorted(status.sequence_number for status in statuses if status.operation == "ALLREDUCE")

        until(lambda: any(status.fingerprint.shapes == ((7,),) for status in ends))
        until(lambda: reduced(starts) == reduced(ends))
        assert len(reduced(ends)) > 5
        dist.destroy_process_group()
    """
    start(PRELUDE + source).finish()
