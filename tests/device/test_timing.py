"""What the hooks say of calls on a device."""

import pytest

from tests.device import machine

pytestmark = [pytest.mark.job, pytest.mark.parallel, pytest.mark.usefixtures("capture")]

PRELUDE = """
        import time, torch, torch.distributed as dist, accelerator, calls, collexport
        from accelerator import RANK, until, work
        from collexport.probe.device.timer import timer

        def until_seen_queued():
            "Only then is it sure that a wait holds up the device, however little is known of its clock."
            queued_ns = time.monotonic_ns()
            until(lambda: timer.until_ns > queued_ns)

        starts, ends = [], []
        collexport.hooks.register_collective_start_hook(starts.append)
        collexport.hooks.register_collective_end_hook(ends.append)
        accelerator.init()
"""


@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])
def test_a_call_lasts_from_the_devices_arrival_to_its_end(start, backend):
    source = """
        result = {}
        accelerator.IS_REAL or accelerator.controls.set_transfer(0.002)
        for call in calls.WAITED_FOR:
            starts.clear(), ends.clear()
            call()  # NCCL connects
            until(lambda: len(starts) == len(ends) == 1 + (call is calls.batched))
            starts.clear(), ends.clear()
            with accelerator.queued_at_once():
                calls.synchronous()  # from here on the devices are in step
                work(0.01 + 0.2 * RANK)
                call()
                until_seen_queued()
            until(lambda: len(starts) == len(ends) == 2 + (call is calls.batched))
            result[call.__name__] = [status.duration for status in ends[1:]]
        accelerator.leave(**result)
        dist.destroy_process_group()
    """
    early, late = start(PRELUDE + source, env={"BACKEND": backend}).finish()
    assert len(early) == 8
    for kind, durations in early.items():
        # On a GPU, a transfer may be too short for a wait to show its end.
        known = [duration for duration in late[kind] if duration is not None or not machine.gpus()]
        assert None not in durations + known, kind
        assert min(durations) > 100 > max(known, default=0), kind


@pytest.mark.usefixtures("only_on_stand_in")
def test_durations_are_the_planted_ones_also_an_hour_into_the_clock(start):
    source = """
        result = []
        for hour in range(2):
            for planted in (0.3, 20):
                accelerator.controls.set_transfer(planted / 1000)
                for call in calls.WAITED_FOR:
                    starts.clear(), ends.clear()
                    torch.accelerator.synchronize()
                    with accelerator.queued_at_once():
                        calls.synchronous()
                        call()
                        until_seen_queued()
                    until(lambda: len(starts) == len(ends) == 2 + (call is calls.batched))
                    transfers = 1 + (call is calls.coalesced and accelerator.is_nccl2())  # it joins none
                    result += [(call.__name__, transfers * planted, status.duration) for status in ends[1:]]
            accelerator.controls.skip(3600)
        accelerator.leave(durations=result)
    """
    for result in start(PRELUDE + source).finish():
        assert len(result["durations"]) == 36
        for kind, planted, measured in result["durations"]:
            assert measured == pytest.approx(planted, rel=0.05), kind


@pytest.mark.usefixtures("only_on_stand_in")
def test_an_end_hook_waits_for_the_device_and_an_end_that_was_not_seen_is_unknown(start, capture):
    source = """
        accelerator.controls.set_transfer(0.002)
        with accelerator.queued_at_once():
            for call in [*calls.WAITED_FOR, calls.overlapped]:
                call()
            until_seen_queued()
            until(lambda: len(starts) == 10)
            assert not ends
        until(lambda: len(ends) == 10)
        accelerator.leave(overlapped=ends[-1].duration, is_nccl2=accelerator.is_nccl2())
    """
    for result in start(PRELUDE + source).finish():
        # Only the native kernel can find the old backend's stream.
        is_seen = capture == "native" or result["is_nccl2"]
        assert result["overlapped"] == (pytest.approx(2, rel=0.05) if is_seen else None)


def test_each_of_ddps_buckets_gets_its_end(start):
    source = """
        import shapes_on_device
        step = shapes_on_device.ddp(accelerator.tensor())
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


def test_hooks_are_told_the_same_on_nccl_as_on_gloo(start):
    source = """
        groups, told = [], {}
        collexport.hooks.register_process_group_hook(lambda group, name: groups.append(name))
        for backend, device in [("nccl", accelerator.DEVICE), ("gloo", "cpu")]:
            groups.clear(), starts.clear(), ends.clear()
            group, data = dist.new_group(backend=backend), torch.ones(8, device=device)
            dist.all_reduce(data, dist.ReduceOp.MAX, group)
            dist.broadcast(data, 1, group, async_op=True).wait()
            dist.all_gather([data.clone(), data.clone()], data, group)
            dist.send(data, 0, group) if RANK else dist.recv(data, 1, group)
            dist.barrier(group)
            until(lambda: len(ends) == 5)
            assert groups == [group.group_name]
            assert {(status.pg_name, status.backend) for status in starts + ends} == {(groups[0], backend)}
            told[backend] = [
                sorted((s.operation, s.sequence_number, s.error, f.shapes, f.dtypes, f.reduce_op, f.root)
                       for s in statuses for f in [s.fingerprint])
                for statuses in (starts, ends)
            ]
        assert told["nccl"] == told["gloo"], told

        groups.clear()
        part = dist.split_group(split_ranks=[[0], [1]])
        assert groups == [part.group_name]
        dist.destroy_process_group()
    """
    start(PRELUDE + source).finish()


@pytest.mark.usefixtures("only_on_stand_in")
def test_a_batch_of_messages_in_compiled_code_lasts_until_its_partner_has_come(start):
    source = """
        operators, durations = torch.ops._c10d_functional, []
        for _ in range(3 * hasattr(operators, "batch_p2p_ops")):
            ends.clear()
            with accelerator.queued_at_once():
                calls.synchronous()
                work(0.2 * RANK)
                tensors = [accelerator.tensor(), accelerator.tensor()]
                arguments = ["isend", "irecv"], [1 - RANK] * 2, [0, 0], tensors
                for output in operators.batch_p2p_ops(*arguments, dist.group.WORLD.group_name):
                    operators.wait_tensor(output)
                until_seen_queued()
            until(lambda: len(ends) == 3)
            durations += [status.duration for status in ends[1:]]
        accelerator.leave(durations=durations)
    """
    if not (durations := start(PRELUDE + source).finish()[0]["durations"]):
        pytest.skip("this torch compiles no batches of messages")
    assert durations == pytest.approx([200] * 6, rel=0.05)
