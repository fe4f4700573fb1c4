"""Finds collectives and messages whose ranks passed arguments that do not fit together."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from operator import attrgetter

from collexport.analysis import bounded
from collexport.analysis.failures.rank_state import IssuedCall, RankState
from collexport.analysis.thresholds import AFTERMATH_NS, MAX_BATCH_AGE_NS
from collexport.protocol.events import COMPARED_FIELDS, CallMetadata, HandledError, Operation

COMPARED = attrgetter(*COMPARED_FIELDS)
# These bound the memory: the calls whose collectives lack a member, and the groups whose call sites diverge.
MAX_WAITING_CALLS = 100_000
MAX_DIVERGENCES = 64


@dataclass(frozen=True)
class Mismatch:
    calls: Mapping[int, IssuedCall]  # by rank
    field: str
    values: Mapping[int, object]  # by rank

    @property
    def handling(self) -> dict[int, HandledError]:
        """These ranks made their call while they handled an exception, unlike all that made another."""
        errors = {r: own.metadata.handling for r, own in self.calls.items() if own.metadata}
        usual = {value for rank, value in self.values.items() if not errors.get(rank)}
        apart = [rank for rank, value in self.values.items() if usual and value not in usual]
        return {rank: error for rank in sorted(apart) if (error := errors.get(rank))}

    @property
    def minority(self) -> list[int]:
        """If no value has a majority, all ranks count as the minority."""
        usual, votes = Counter(self.values.values()).most_common(1)[0]
        has_majority = 2 * votes > len(self.values)
        return sorted(rank for rank, value in self.values.items() if value != usual or not has_majority)


@dataclass
class Divergence:
    """The latest series of a group's collectives that its members called from different lines."""

    calls: Mapping[int, IssuedCall]  # those of the first collective in the series
    is_ongoing: bool = True
    is_first: bool = True


@dataclass(eq=False)
class _MatchedCalls:
    size: int
    calls: dict[int, IssuedCall] = field(default_factory=dict)
    undescribed: set[int] = field(default_factory=set)  # their calls may come again with their metadata
    distinct: list[tuple[object, IssuedCall]] = field(default_factory=list)  # one call for each fingerprint
    is_polled: bool = False  # all nodes have been asked for their calls


class MismatchDetector:
    """Matches the ranks' calls. Only the first mismatch counts, since all later calls are out of step."""

    def __init__(self, states: Mapping[int, RankState], heard: Sized) -> None:
        """`heard` also has the ranks that the hub does not track."""
        self._heard = heard
        self._states = states
        self._waiting: OrderedDict[Hashable, _MatchedCalls] = OrderedDict()
        self._waiting_calls = 0
        self._divergences: OrderedDict[str, Divergence] = OrderedDict()
        self._mismatched: _MatchedCalls | None = None
        self._mismatched_ns = 0
        self._field = ""  # in which its calls differ

    @property
    def explains_stop(self) -> bool:
        """A mismatch explains the hang or the abort that follows it, unless the job has gone on since."""
        calls_ns = (state.last.start_ns for state in self._states.values() if state.last)
        return self._mismatched is not None and all(
            ns <= self._mismatched_ns + AFTERMATH_NS for ns in calls_ns
        )

    def add(self, call: IssuedCall, is_polled: bool = False) -> None:
        if call.takes_any_source:
            return
        key = (call.channel, call.event.sequence)
        size = 2 if call.is_message else len(call.members)
        matched = self._waiting.get(key) or self._waiting.setdefault(key, _MatchedCalls(size))
        self._waiting_calls += call.rank not in matched.calls
        matched.calls[call.rank] = call
        matched.is_polled |= is_polled
        (matched.undescribed.add if call.awaits_metadata else matched.undescribed.discard)(call.rank)
        self._compare(call, matched)
        if len(matched.calls) == matched.size and not matched.undescribed:
            self._waiting_calls -= len(self._waiting.pop(key).calls)
            if not call.is_message and matched is not self._mismatched:
                self._compare_sites(call.group.key, matched)
        while self._waiting_calls > MAX_WAITING_CALLS and not is_polled:
            self._waiting_calls -= len(self._waiting.popitem(last=False)[1].calls)

    def mismatch(self, now_ns: int, no_more_to_come: bool) -> Mismatch | None:
        matched = self._mismatched
        if matched is None:
            return None
        may_get_more = len(matched.calls) < matched.size and not no_more_to_come
        if may_get_more and now_ns - self._mismatched_ns < MAX_BATCH_AGE_NS:  # they show the minority
            return None
        if may_get_more and len(self._states) < len(self._heard) and not matched.is_polled:
            return None  # most of the tracked ranks may be the odd ones
        values = {rank: _value(call, self._field) for rank, call in matched.calls.items()}
        return Mismatch(matched.calls, self._field, {r: v for r, v in values.items() if v is not None})

    def divergence(self, group_key: str) -> Divergence | None:
        """Call sites that diverge again and again do so on purpose, as with `if rank == 0: broadcast`."""
        divergence = self._divergences.get(group_key)
        return divergence if divergence and (divergence.is_ongoing or divergence.is_first) else None

    def is_mismatched(self, call: IssuedCall) -> bool:
        return self._mismatched is not None and self._mismatched.calls.get(call.rank) is call

    def _compare(self, call: IssuedCall, matched: _MatchedCalls) -> None:
        fingerprint = call.event.operation, call.group.unseen, call.metadata and COMPARED(call.metadata)
        if any(fingerprint == known for known, _ in matched.distinct):  # as nearly always
            return
        if self._mismatched is None or call.start_ns < self._mismatched_ns:
            differing = (self._differing_field(call, other) for _, other in matched.distinct)
            if name := next(filter(None, differing), None):
                self._mismatched, self._mismatched_ns, self._field = matched, call.start_ns, name
        matched.distinct.append((fingerprint, call))

    def _differing_field(self, one: IssuedCall, other: IssuedCall) -> str | None:
        if one.group.unseen != other.group.unseen:  # they began to count at different points
            return None
        if not one.is_message and one.operation != other.operation:
            return "operation"
        if one.metadata is None or other.metadata is None:
            return None
        if one.operation == Operation.NEW_GROUP:
            mine, theirs = set(one.metadata.ranks or ()), set(other.metadata.ranks or ())
            return "ranks" if mine != theirs and mine & theirs else None

        fields: Sequence[str] = ("device_type", "dtypes", "reduce_op", "root", "shapes")
        if one.is_message:
            send, receive = (one, other) if one.operation == Operation.SEND else (other, one)
            if (state := self._states.get(receive.rank)) and state.takes_any_source:  # they may be no pair
                return None
            # A receive's buffer may be flat, or larger than the message.
            fields = ("dtypes", "shapes") if send.event.nbytes > receive.event.nbytes else ("dtypes",)
        elif one.metadata.op_type != other.metadata.op_type:
            fields = fields[:-1]  # a list and a flat tensor can hold the same
        values = {name: {_value(one, name), _value(other, name)} - {None} for name in fields}
        return next((name for name in fields if len(values[name]) > 1), None)

    def _compare_sites(self, group_key: str, matched: _MatchedCalls) -> None:
        sites = {call.site for call in matched.calls.values()} - {None}
        divergence = self._divergences.get(group_key)
        if len(sites) <= 1 and divergence:
            divergence.is_ongoing = False
        elif len(sites) > 1:
            if not (divergence and divergence.is_ongoing):
                divergence = Divergence(matched.calls, is_first=divergence is None)
            bounded.put(self._divergences, group_key, divergence, MAX_DIVERGENCES)


def _value(call: IssuedCall, name: str) -> object:
    """Returns a field of the call's fingerprint, in a form that can be counted and shown."""
    if name == "operation":
        return call.operation.name
    value = getattr(call.metadata or CallMetadata(0, ""), name)
    if value is None:
        return None
    if name == "dtypes":
        return ", ".join(value) or None
    if name == "shapes":
        return ", ".join(str(list(shape)) for shape in value)
    return str(list(value)) if name == "ranks" else value
