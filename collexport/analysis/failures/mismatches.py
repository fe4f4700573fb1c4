"""Compares what the ranks gave to each collective."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from collexport.analysis.failures.rank_state import IssuedCall, RankState
from collexport.protocol.events import SECOND_NS, CallMetadata, Operation

# Calls whose collective still lacks a member.
MAX_WAITING_CALLS = 100_000
MAX_GROUPS = 4096
# Once two ranks disagree, how long the others get to arrive and show which is the minority.
QUORUM_NS = 2 * SECOND_NS
COMPARED = attrgetter("device_type", "dtypes", "reduce_op", "root", "shapes", "ranks")


@dataclass(frozen=True)
class Mismatch:
    calls: Mapping[int, IssuedCall]  # by rank
    field: str
    values: Mapping[int, object]  # by rank

    @property
    def minority(self) -> list[int]:
        """All, if no value has a majority."""
        usual, votes = Counter(self.values.values()).most_common(1)[0]
        return sorted(
            rank for rank, value in self.values.items() if value != usual or 2 * votes <= len(self.values)
        )


@dataclass
class Divergence:
    """The latest run of a group's collectives that the ranks made from different lines."""

    calls: Mapping[int, IssuedCall]  # the first of the run
    lasts: bool = True
    is_first: bool = True


@dataclass(eq=False)
class _Meeting:
    size: int
    calls: dict[int, IssuedCall] = field(default_factory=dict)


class MismatchDetector:
    """Only the first mismatch counts: once ranks are out of step, all that follows disagrees too."""

    def __init__(self, positions: Mapping[int, RankState]) -> None:
        self._positions = positions
        self._waiting: OrderedDict[Hashable, _Meeting] = OrderedDict()
        self._waiting_calls = 0
        self._partings: dict[str, Divergence] = {}
        self._disputed: _Meeting | None = None
        self._disputed_ns = 0

    @property
    def in_dispute(self) -> bool:
        return self._disputed is not None

    def add(self, call: IssuedCall) -> None:
        if call.takes_any_source:
            return
        key = (call.channel, call.event.sequence)
        meeting = self._waiting.get(key) or self._waiting.setdefault(
            key, _Meeting(2 if call.is_message else len(call.members))
        )
        # Any of the others will do, but for `new_group`, where disjoint lists agree with everything.
        others = (
            list(meeting.calls.values()) if call.operation == Operation.NEW_GROUP else _first(meeting.calls)
        )
        self._waiting_calls += call.rank not in meeting.calls
        meeting.calls[call.rank] = call
        is_earlier = self._disputed is None or call.start_ns < self._disputed_ns
        if is_earlier and any(self._differing_field(call, other) for other in others):
            self._disputed, self._disputed_ns = meeting, call.start_ns

        if len(meeting.calls) == meeting.size:
            self._waiting_calls -= len(self._waiting.pop(key).calls)
            if not call.is_message and not self._is_out_of_step(call):
                self._compare_sites(call.group.key, meeting)
        while self._waiting_calls > MAX_WAITING_CALLS and self._waiting:
            self._waiting_calls -= len(self._waiting.popitem(last=False)[1].calls)

    def mismatch(self, now_ns: int, no_more_to_come: bool) -> Mismatch | None:
        meeting = self._disputed
        if meeting is None:
            return None
        if (
            len(meeting.calls) < meeting.size
            and now_ns - self._disputed_ns < QUORUM_NS
            and not no_more_to_come
        ):
            return None
        calls = list(meeting.calls.values())
        firsts = calls if calls[0].operation == Operation.NEW_GROUP else calls[:1]
        name = next(
            filter(None, (self._differing_field(one, other) for one in firsts for other in calls)), None
        )
        if name is None:
            return None
        values = {call.rank: value for call in calls if (value := _value(call, name)) is not None}
        return Mismatch(meeting.calls, name, values)

    def parting(self, group_key: str) -> Divergence | None:
        """Ranks that part and meet again all the time do so on purpose, as with `if rank == 0: broadcast`."""
        parting = self._partings.get(group_key)
        return parting if parting is not None and (parting.lasts or parting.is_first) else None

    def is_disputed(self, call: IssuedCall) -> bool:
        return self._disputed is not None and self._disputed.calls.get(call.rank) is call

    def _is_out_of_step(self, call: IssuedCall) -> bool:
        disputed = _first(self._disputed.calls) if self._disputed else []
        return any(d.channel == call.channel and d.event.sequence <= call.event.sequence for d in disputed)

    def _differing_field(self, one: IssuedCall, other: IssuedCall) -> str | None:
        if one.group.unseen != other.group.unseen:  # they began to count at different points
            return None
        if not one.is_message and one.operation != other.operation:
            return "operation"
        if one.description is None or other.description is None:
            return None
        if COMPARED(one.description) == COMPARED(other.description):  # as nearly always, and quick to see
            return None
        if one.operation == Operation.NEW_GROUP:
            mine, theirs = set(one.description.ranks or ()), set(other.description.ranks or ())
            return "ranks" if mine != theirs and mine & theirs else None

        fields: Sequence[str] = ("device_type", "dtypes", "reduce_op", "root", "shapes")
        if one.is_message:
            send, receive = (one, other) if one.operation == Operation.SEND else (other, one)
            if self._positions[receive.rank].takes_any_source:  # then we may have paired the wrong two
                return None
            # A receive's buffer may be flat, or larger than the message.
            fields = ("dtypes", "shapes") if send.event.nbytes > receive.event.nbytes else ("dtypes",)
        elif one.description.op_type != other.description.op_type:
            fields = fields[:-1]  # a list and a flat tensor can hold the same
        return next((name for name in fields if _disagree(_value(one, name), _value(other, name))), None)

    def _compare_sites(self, group_key: str, meeting: _Meeting) -> None:
        sites = {call.description.site for call in meeting.calls.values() if call.description} - {None}
        parting = self._partings.get(group_key)
        if len(sites) <= 1:
            if parting is not None:
                parting.lasts = False
        elif (parting is None and len(self._partings) < MAX_GROUPS) or (
            parting is not None and not parting.lasts
        ):
            self._partings[group_key] = Divergence(meeting.calls, is_first=parting is None)


def _first(calls: Mapping[int, IssuedCall]) -> list[IssuedCall]:
    return [next(iter(calls.values()))] if calls else []


def _disagree(one: object, other: object) -> bool:
    return one is not None and other is not None and one != other


def _value(call: IssuedCall, name: str) -> object:
    """A field of the fingerprint, in a form that can be counted and shown."""
    if name == "operation":
        return call.operation.name
    value = getattr(call.description or CallMetadata(0, ""), name)
    if name == "dtypes":
        return ", ".join(value) or None
    if name == "shapes" and value is not None:
        return ", ".join(str(list(shape)) for shape in value)
    return str(list(value)) if name == "ranks" and value is not None else value
