"""`planned_gc`, each case in a process of its own, since it changes the collector."""

import subprocess
import sys
import textwrap

import pytest

import collexport
from tests.harness import PATIENCE_SECONDS, ROOT

PRELUDE = """
import gc, os, sys, collexport

full, step = [], 0
gc.callbacks.append(lambda phase, info: phase == "start" and info["generation"] == 2 and full.append(step))

def state():
    return gc.isenabled(), gc.get_threshold(), gc.get_freeze_count() > 1000

def cycles(count):
    made = [[] for _ in range(count)]
    for one in made:
        one.append(made)
    return made
"""
OPTIMIZERS = """
import torch

def parameters():
    return [torch.nn.Parameter(torch.ones(2))]

class Subclass(torch.optim.SGD):
    def step(self):
        return super().step()
"""


@pytest.fixture(params=["python3.14.0", "python3.14t"])
def other_python(request, program):
    return program(request.param, "see .ci/install-programs")


def run(*sources, python=sys.executable):
    source = "\n".join(map(textwrap.dedent, (PRELUDE, *sources)))
    done = subprocess.run(
        [python, "-c", source], cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE_SECONDS
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.job
@pytest.mark.parallel
def test_it_collects_after_the_same_step_whatever_the_optimizers():
    run("plan = collexport.planned_gc(every=4); assert 'torch' not in sys.modules", OPTIMIZERS, """
        import torch.distributed as dist
        from torch.distributed.optim import ZeroRedundancyOptimizer
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        sgd = torch.optim.SGD(parameters())
        compiled = torch.optim.Adam(weights := parameters())
        weights[0].grad = torch.ones(2)
        for steppers in (
            [sgd.step],
            [Subclass(parameters()).step],
            [ZeroRedundancyOptimizer(parameters(), torch.optim.SGD, lr=0.1).step],
            [sgd.step, torch.optim.Adam(parameters()).step, Subclass(parameters()).step],
            [torch.compile(compiled.step, backend="eager")],
        ):
            full.clear()
            for step in range(1, 14):
                for stepper in steppers:
                    stepper()
            assert full == [1, 4, 8, 12], (steppers, full)
            plan = collexport.planned_gc(every=4)

        plan.close()
        hooks = sys.modules["torch.optim.optimizer"]
        assert not hooks._global_optimizer_pre_hooks and not hooks._global_optimizer_post_hooks
        dist.destroy_process_group()
    """)  # fmt: skip


def test_no_full_collection_comes_out_of_turn():
    run("""
        def train(after_step):
            global step
            kept = []
            full.clear()
            for step in range(1, 31):
                kept.append(cycles(20_000))
                after_step()
            return list(full)

        gc.set_threshold(700, 10, 10)  # as up to Python 3.12
        assert len(train(lambda: None)) > 2
        assert train(collexport.planned_gc(every=15, manual=True).step) == [1, 15, 30]
    """)


def test_the_pauses_of_a_collector_with_no_young_collections_count_as_full_ones(other_python):
    run("""
        from collexport.probe.sampling.gc_monitor import GcMonitor
        (monitor := GcMonitor()).install()
        kept = cycles(200_000)
        monitor.remove()
        pauses = monitor.take_pauses()
        assert {pause.generation for pause in pauses} == {2}, pauses
        assert all(pause.where for pause in pauses), pauses
    """, python=other_python)  # fmt: skip


def test_a_collector_with_no_young_collections_keeps_to_the_plan_too(other_python):
    run("""
        thresholds, any_kind = gc.get_threshold(), set()
        plan = collexport.planned_gc(every=15, manual=True)
        gc.callbacks.append(lambda phase, info: any_kind.add(step))
        kept = []
        for step in range(1, 31):
            kept.append(cycles(20_000))
            plan.step()
        assert any_kind == {1, 15, 30}, any_kind

        step = "none comes"
        for _ in range(40):
            cycles(100_000)
        assert step in any_kind
        plan.close()
        assert gc.get_threshold() == thresholds
    """, python=other_python)  # fmt: skip


def test_the_start_up_heap_is_frozen_and_close_restores_all():
    run("""
        gc.set_threshold(500, 7, 9)
        before = state()
        plan = collexport.planned_gc(manual=True)
        model = cycles(50_000)
        plan.step()
        assert len(gc.get_objects()) < 1000
        plan.close()
        plan.close()
        assert state() == before
        full.clear()
        for _ in range(100):
            plan.step()
        assert full == []
    """)


def test_a_job_that_has_its_own_arrangement_keeps_it():
    run("""
        gc.disable()
        gc.freeze()
        before = state()
        collexport.planned_gc(manual=True)
        collexport.planned_gc(manual=True).close()
        assert state() == before
    """)


def test_a_rank_with_too_many_new_objects_collects_even_if_no_step_comes():
    run("""
        collexport.planned_gc(every=10**6)
        most = 0
        for _ in range(80):
            garbage = cycles(100_000)
            most = max(most, sys.getallocatedblocks())
        assert most < 9_000_000, most  # two blocks each, so 16 million without a collection
    """)


def test_a_rank_whose_few_cycles_hold_much_memory_collects_too():
    run("""
        gc.disable()
        plan = collexport.planned_gc(every=10**6, manual=True)
        for step in range(1, 25):
            cycles(1).append(b"x" * 2**26)
            plan.step()
        assert len([at for at in full if at > 1]) >= 2, full
    """)


def test_a_forked_worker_gets_the_normal_collector_back():
    run("""
        thresholds = gc.get_threshold()
        collexport.planned_gc(manual=True)
        if os.fork() == 0:
            full.clear()
            kept = [cycles(20_000) for _ in range(20)]
            os._exit(0 if full and gc.get_threshold() == thresholds else 1)
        assert os.wait()[1] == 0
        assert gc.get_threshold() != thresholds
    """)


def test_a_forked_rank_takes_the_plan_up_at_its_first_step():
    run("""
        thresholds = gc.get_threshold()
        plan = collexport.planned_gc(every=4, manual=True)
        planned = gc.get_threshold()
        if os.fork() == 0:
            full.clear()
            for step in range(1, 10):
                plan.step()
            assert (full, gc.get_threshold()) == ([1, 4, 8], planned)
            plan.close()
            os._exit(0 if gc.get_threshold() == thresholds else 1)
        assert os.wait()[1] == 0
    """)


@pytest.mark.parametrize(
    ("every", "error"), [(0, ValueError), (2.5, TypeError), ("50", TypeError), (True, TypeError)]
)
def test_a_wrong_interval_is_refused(every, error):
    with pytest.raises(error, match="every must be"):
        collexport.planned_gc(every)
