"""Keeps one rank's events of the last minutes, and what the hub has not been told about it."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from collexport.agent.parts import Part
from collexport.protocol.events import SECOND_NS, Device, Stack
from collexport.protocol.readings import GpuReading
from collexport.sums import tables
from collexport.sums.tables import EventBlock, Numbers

KEPT_NS = 120 * SECOND_NS
# A rank with more events than this keeps them only for the shorter time. An event takes 120 bytes.
MANY_EVENTS, LEAST_KEPT_NS = 2**17, 15 * SECOND_NS
MAX_EVENTS = 2**20
MAX_RECORDS = 4096
# The hub gets each of these records once, however long ago the rank has sent it.
_SERIES = ("pauses", "samples", "steps", "worker_starts")
# The hub wants to know these of every rank.
_STATUS = ("source", "choices", "errors", "unseen_calls", "capture_problem")
_DEVICE_STATUS = list(map(Device._fields.index, ["uuid", "problem", "is_followed"]))
_IS_WORKING, _GPU_ERRORS = Stack._fields.index("is_working"), GpuReading._fields.index("errors")


class EventLog:
    """Its times are on the node's clock, and 0 for what has never happened."""

    def __init__(self, first: Part) -> None:
        self.latest = first
        self.rank: int = first.batch["source"]["rank"]
        self.first_position = self.end_position = self.sent_position = int(first.batch["position"])
        self.blocks: deque[EventBlock] = deque()
        self.groups: dict[int, Sequence[Any]] = {}  # by index
        self.descriptions: dict[int, Sequence[Any]] = {}  # by id
        self.heard_ns = self.moved_ns = self.worked_ns = self.unchecked_ns = 0
        self.dropped = 0
        self._events = 0
        self._gpu_reading: Sequence[Any] | None = None  # the latest with errors
        self._unsent = {name: deque[object](maxlen=MAX_RECORDS) for name in _SERIES}

    @property
    def status(self) -> list[object]:
        batch, reading = self.latest.batch, self._gpu_reading
        device = batch["device"] and [batch["device"][index] for index in _DEVICE_STATUS]
        return [*(batch[name] for name in _STATUS), device, reading and reading[_GPU_ERRORS]]

    def add(self, part: Part, now_ns: int) -> EventBlock | None:
        """Returns the new events, if any. A rank sends a batch again if it has had no reply."""
        batch = part.batch
        if not self.heard_ns or batch["until_ns"] != self.latest.batch["until_ns"]:
            for name, unsent in self._unsent.items():
                unsent.extend(batch[name])
        self.latest, self.heard_ns, self.moved_ns = part, now_ns, self.moved_ns or batch["until_ns"]
        if batch["expects_wait"] or (batch["stack"] and batch["stack"][_IS_WORKING]):
            self.worked_ns = batch["until_ns"]
        if batch["gpu_reading"] and batch["gpu_reading"][_GPU_ERRORS]:
            self._gpu_reading = batch["gpu_reading"]
        if part.end_position <= self.end_position:
            return None
        columns = np.frombuffer(part.events, np.int64).reshape(tables.FIELDS, -1)
        position = max(self.end_position, batch["position"])
        groups = [_shared(self.groups, group) for group in batch["groups"]]
        descriptions = [_shared(self.descriptions, metadata) for metadata in batch["descriptions"]]
        block = EventBlock(
            self.rank, position, columns[:, position - batch["position"] :], groups, descriptions
        )
        self.end_position, self.moved_ns = block.end_position, int(columns[tables.TIME, -1])
        self.blocks.append(block)
        self._events += block.columns.shape[1]
        self._forget()
        return block

    def abridged(self, events: Numbers) -> Part:
        """Returns one batch for all that has happened since `note_sent`, with only these events."""
        named = {
            name: [known[key] for key in set(events[row].tolist()) if key in known]
            for name, known, row in (
                ("groups", self.groups, tables.GROUP),
                ("descriptions", self.descriptions, tables.DESCRIPTION),
            )
        }
        series = {name: list(unsent) for name, unsent in self._unsent.items()}
        return self._with(events, self.sent_position, **named, **series)

    def announcement(self, events: Numbers) -> Part:
        """Returns the rank's status, with these events."""
        nothing = dict.fromkeys([*_SERIES, "groups", "descriptions"], ())
        return self._with(events, self.first_position, **nothing, stack=None, farewell=None)

    def note_sent(self) -> None:
        self.sent_position = self.end_position
        for unsent in self._unsent.values():
            unsent.clear()

    def _with(self, events: Numbers, position: int, **fields: object) -> Part:
        batch = self.latest.batch | fields
        batch |= {"position": position, "length": self.end_position - position}
        batch["places"] = (events[tables.POSITION] - position).tolist()
        batch["gpu_reading"] = batch["gpu_reading"] or self._gpu_reading
        return Part(self.latest.fields | {"batch": batch}, events[: tables.FIELDS].tobytes())

    def _forget(self) -> None:
        """The events before the latest block stay, since a long segment may have begun in them."""
        while len(self.blocks) > 2:
            age_ns = self.moved_ns - int(self.blocks[1].columns[tables.TIME, -1])
            kept_ns = LEAST_KEPT_NS if self._events > MANY_EVENTS else KEPT_NS
            if age_ns < kept_ns and self._events < MAX_EVENTS:
                break
            self._events -= self.blocks.popleft().columns.shape[1]


def _shared(known: dict[int, Sequence[Any]], record: Sequence[Any]) -> Sequence[Any]:
    """Keeps one copy of a record that each batch repeats. The one that has been unused longest makes room."""
    kept = known.pop(record[0], None)
    known[record[0]] = kept = kept if kept is not None and kept == record else record
    if len(known) > MAX_RECORDS:
        del known[next(iter(known))]
    return kept
