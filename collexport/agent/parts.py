"""Holds one rank's part in a node's request. Its events stay as the rank has encoded them."""

import json
from dataclasses import dataclass
from typing import Any

from collexport.protocol import wire
from collexport.protocol.events import Event

_EVENT_BYTES = 8 * len(Event._fields)


@dataclass(eq=False)
class Part:
    fields: dict[str, Any]  # those of a Request, but for its times
    events: bytes

    @classmethod
    def of(cls, encoded_batch: bytes) -> "Part":
        end = wire.LENGTH_PREFIX.size + wire.header_bytes(encoded_batch)
        return cls(json.loads(encoded_batch[wire.LENGTH_PREFIX.size : end]), encoded_batch[end:])

    @property
    def batch(self) -> dict[str, Any]:
        batch: dict[str, Any] = self.fields["batch"]
        return batch

    @property
    def rank(self) -> int:
        return int(self.batch["source"]["rank"])

    @property
    def member(self) -> str:
        return str(self.batch["source"]["member"])

    @property
    def is_observation(self) -> bool:
        return "observation" in self.fields

    @property
    def end_position(self) -> int:
        return int(self.batch["position"]) + len(self.events) // _EVENT_BYTES

    def encode(self, sent_ns: int, echo: tuple[int, int] | None) -> bytes:
        return wire.join_header({**self.fields, "sent_ns": sent_ns, "echo": echo}, [self.events])
