"""What the probe of a simulated rank sends."""

import random
from bisect import bisect_left
from collections import defaultdict
from functools import partial

from collexport.protocol.events import (
    SAMPLE_NS,
    SECOND_NS,
    Batch,
    Event,
    JobInfo,
    RankIdentity,
    Sample,
    StepEnd,
)
from tests.simulation.ranks import BOOT_NS, Doing

BATCH_NS = SECOND_NS // 2
WAITING = Doing("asleep", where="train.py:45 in step")


def job_info(size=4, window=60.0, name="sim", launch="launch", accept=""):
    return JobInfo(
        name,
        launch,
        attempt=0,
        world_size=size,
        window_seconds=window,
        min_lost_fraction=0.05,
        hang_after_seconds=60,
        accept=accept,
    )


def batches(
    rank,
    job,
    until_ns,
    *,
    keep=None,
    clock=lambda time_ns: time_ns,
    starved=0.0,
    native_starved=lambda rank: 0.0,
    of_helpers=0.0,
    unknown_ends=0.0,
    is_watched=lambda rank: False,
    sample_seconds=lambda rank: 0.0,
    cores=None,
    batch_ns=BATCH_NS,
    **fields,
):
    """`keep(rank, event)` says which events are not dropped; `clock` turns a true time into the rank's.

    `of_helpers` is the share of the sampled waits for a core that were those of native threads.
    """
    node = f"node-{rank.rank // 2}"
    source = RankIdentity(
        rank.rank,
        f"member-{rank.rank}",
        node,
        "host",
        100 + rank.rank,
        "",
        "python",
        cores=job.world_size if cores is None else cores,
    )
    chance = random.Random(f"samples {rank.rank} {until_ns}")
    events, pauses = defaultdict(list), defaultdict(list)
    for event in rank.all_events(unknown_ends):
        events[(event.time_ns - BOOT_NS) // batch_ns].append(event)
    for pause in rank.pauses:
        pauses[(pause.start_ns - BOOT_NS) // batch_ns].append(pause)
    position = dropped = run_queue_ns = 0
    for number in range((until_ns - BOOT_NS) // batch_ns + 1):
        begin_ns, dense = BOOT_NS + number * batch_ns, is_watched(rank.rank)
        made = events.pop(number, [])
        kept = [(e.phase, clock(e.time_ns), *e[2:]) for e in made if not keep or keep(rank.rank, e)]
        dropped += len(made) - len(kept)
        mean_ns = SAMPLE_NS if dense else int(sample_seconds(rank.rank) * SECOND_NS)
        pause = partial(rank.random.uniform, 0.5, 1.5) if dense else partial(chance.expovariate, 1)
        samples = list(_samples(rank, begin_ns, begin_ns + batch_ns, dense, mean_ns, pause, clock))
        steps, starts = (
            _within(times, begin_ns, batch_ns) for times in (rank.step_times, rank.worker_starts)
        )
        age = number * batch_ns / SECOND_NS
        share = starved(age) if callable(starved) else starved
        run_queue_ns += int(share * batch_ns + (1 - of_helpers) * sum(s.run_queue_ns for s in samples))
        yield Batch(
            job=job,
            source=source,
            until_ns=clock(begin_ns + batch_ns),
            position=position,
            columns=list(zip(*kept, strict=True)) or [() for _ in Event._fields],
            groups=[rank.all_groups[index] for index in sorted({event.group for event in made})],
            pauses=[p._replace(start_ns=clock(p.start_ns), end_ns=clock(p.end_ns)) for p in pauses[number]],
            dropped=dropped,
            run_queue_ns=run_queue_ns,
            samples=samples,
            steps=[StepEnd(n, clock(rank.step_times[n])) for n in steps],
            worker_starts=[clock(rank.worker_starts[n]) for n in starts],
            native_run_queue_ns=int(native_starved(rank.rank) * batch_ns) if dense else None,
            **{"gc_threshold": 700, **fields},
        )
        position += len(kept)


def _within(times_ns, begin_ns, length_ns):
    return range(bisect_left(times_ns, begin_ns), bisect_left(times_ns, begin_ns + length_ns))


def _samples(rank, begin_ns, until_ns, dense, mean_ns, pause, clock):
    while begin_ns < until_ns:
        end_ns = min(until_ns, begin_ns + max(1, int(pause() * mean_ns))) if mean_ns else until_ns
        spent, last, holder = defaultdict(int), WAITING, None
        for index in range(bisect_left(rank.doings, (begin_ns,)), len(rank.doings)):
            to_ns, from_ns, doing = rank.doings[index]
            if from_ns >= end_ns:
                break
            spent[doing.state] += min(to_ns, end_ns) - max(from_ns, begin_ns)
            last, holder = doing if to_ns >= end_ns else WAITING, doing.holder or holder
        times = (clock(begin_ns), clock(end_ns), dense, spent["cpu"], spent["run_queue"], spent["gil"])
        held = holder, holder and "train.py:20 in summarise"
        is_busy = rank.busy_share(end_ns - 1, end_ns)
        busy_share = rank.busy_share(begin_ns, end_ns) if dense else is_busy
        state = "device" if is_busy else "asleep" if last.state in ("asleep", "gil") else "running"
        moment = mean_ns * (end_ns < until_ns), 0, state, last.model_input, rank.busy_workers(end_ns)
        yield Sample(*times, last.activity, last.where, *held, busy_share, last.waits_for_queue, *moment)
        begin_ns = end_ns
