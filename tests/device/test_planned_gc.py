"""Tests that `planned_gc` bounds the GPU memory which garbage holds."""

import pytest

pytestmark = [pytest.mark.job, pytest.mark.parallel]

SOURCE = """
    import gc, torch, accelerator, collexport
    from accelerator import DEVICE, IS_REAL

    def driver_calls():
        counts = None if IS_REAL else accelerator.controls.counts
        return counts and (counts.contexts, counts.synchronisations)

    gc.disable()
    plan = collexport.planned_gc(every=10**6, manual=True)
    plan.step()
    assert not torch.cuda.is_initialized()

    # DEVICE is not the current device, unless there is only one.
    def leave_garbage():
        cycle = [torch.empty(2**27, dtype=torch.uint8, device=DEVICE)]
        cycle.append(cycle)

    leave_garbage()
    plan = collexport.planned_gc(every=10**6, manual=True)
    weights = torch.empty(8, device=DEVICE)
    before = driver_calls()
    for _ in range(24):
        leave_garbage()
        plan.step()
    assert driver_calls() == before
    accelerator.leave(most=torch.cuda.max_memory_allocated(DEVICE))
"""


def test_cycles_that_hold_gpu_tensors_are_collected_without_a_wait_or_a_new_context(start):
    (result,) = start(SOURCE, ranks=1).finish()
    assert result["most"] < 2**30
