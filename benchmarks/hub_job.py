"""The job of the hub's benchmark. Any event follows from its position, so nothing is kept.

Nodes of eight ranks make all-reduces among themselves, and some calls of each step are with all ranks. A step
takes a second, until one rank begins to collect garbage in each, which costs the job a fifth of its time.
"""

from dataclasses import dataclass

import numpy as np

from collexport.protocol import wire
from collexport.protocol.events import (
    BLOCKING,
    END,
    NO_BACKWARD,
    NO_PEER,
    SECOND_NS,
    Batch,
    CallMetadata,
    Event,
    Group,
    Operation,
    Pause,
    RankIdentity,
    StepEnd,
)
from tests.simulation.probes import job_info

NODE = 8
PAUSE_NS = SECOND_NS // 4
TRANSFER_SHARE, JITTER_SHARE = 0.2, 0.02
NBYTES = 4096
DESCRIPTION = CallMetadata(0, "ALLREDUCE", ["float32"], [[1024]], "cpu", "SUM", None, None, "MainThread")
CLOCK = wire.clock_id()


@dataclass(frozen=True)
class Job:
    size: int
    calls: int  # in a step
    world_calls: int  # the last ones of a step
    began_ns: int
    sound_steps: int
    quiet_until_ns: int = 0  # the agents only join until then

    @property
    def culprit(self):
        return self.size // 3

    @property
    def fault_ns(self):
        return self.step_ns(self.sound_steps)

    def step_ns(self, step):
        return self.began_ns + step * SECOND_NS + np.maximum(0, step - self.sound_steps) * PAUSE_NS

    def step_at(self, time_ns):
        sound = min(self.sound_steps, (time_ns - self.began_ns) // SECOND_NS)
        return int(sound + max(0, time_ns - self.fault_ns) // (SECOND_NS + PAUSE_NS))

    def is_world(self, numbers):
        """A call's number counts through all steps."""
        return numbers % self.calls >= self.calls - self.world_calls

    def times_ns(self, ranks, numbers, is_end):
        """The culprit is late from its first call on, its node from that call's end, and later all."""
        steps, calls = np.divmod(numbers, self.calls)
        is_late = (ranks == self.culprit) | (calls + is_end > self.calls - self.world_calls)
        is_late |= (ranks // NODE == self.culprit // NODE) & (calls + is_end > 0)
        jitter = ((numbers * 104729 + ranks * 7919) * 2654435761 % 1009) / 1009 * JITTER_SHARE
        slot_ns = SECOND_NS // self.calls
        in_slot_ns = (np.where(is_end, 1, 1 - TRANSFER_SHARE - jitter) * slot_ns).astype(int) - 1
        return (
            self.step_ns(steps)
            + calls * slot_ns
            + in_slot_ns
            + PAUSE_NS * (is_late & (steps >= self.sound_steps))
        )

    def position_at(self, rank, time_ns):
        positions = 2 * self.calls * self.step_at(time_ns) + np.arange(2 * self.calls)
        return int(
            positions[0] + self.times_ns(rank, *np.divmod(positions, 2)).searchsorted(time_ns, "right")
        )

    def columns(self, rank, positions):
        numbers, is_end = np.divmod(positions, 2)
        steps, calls, is_world = *np.divmod(numbers, self.calls), self.is_world(numbers)
        own_calls = self.calls - self.world_calls
        given = {
            "phase": is_end * END,
            "time_ns": self.times_ns(rank, numbers, is_end),
            "flags": BLOCKING,
            "backward": NO_BACKWARD,
            "call": numbers,
            "operation": int(Operation.ALLREDUCE),
            "group": ~is_world,
            "nbytes": NBYTES * (1 + self.calls * (calls == self.calls - 1)),
            "peer": NO_PEER,
            "sequence": np.where(
                is_world, steps * self.world_calls + calls - own_calls, steps * own_calls + calls
            ),
        }
        return np.array([np.zeros_like(positions) + given.get(name, 0) for name in Event._fields])

    def batch(self, rank, since_ns, until_ns, **fields):
        """The rank's status, with its pauses and steps of that period. The fields give its events."""
        node, steps = rank // NODE, range(self.step_at(since_ns), self.step_at(until_ns) + 1)
        begins_ns = [int(self.step_ns(step)) for step in steps]
        paused_ns = [ns for ns in begins_ns if ns >= self.fault_ns and rank == self.culprit]
        return Batch(
            job=job_info(self.size),
            source=RankIdentity(
                rank, f"member-{rank}", f"node-{node}", f"node-{node}", 100 + rank, CLOCK, "native"
            ),
            until_ns=until_ns,
            groups=[
                Group(0, "world", "world", None),
                Group(1, f"tp-{node}", "tp", range(node * NODE, (node + 1) * NODE)),
            ],
            descriptions=[DESCRIPTION],
            pauses=[
                Pause(ns + 1, ns + PAUSE_NS, 2, "train.py:88 in log_step")
                for ns in paused_ns
                if since_ns < ns + PAUSE_NS <= until_ns
            ],
            steps=[StepEnd(n, ns) for n, ns in zip(steps, begins_ns, strict=True) if since_ns < ns],
            gc_threshold=700,
            **fields,
        )
