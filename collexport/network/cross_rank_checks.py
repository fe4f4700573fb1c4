"""What is wrong with the ranks' choices, taken together. It reads nothing, so the hub can use it too."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from ipaddress import ip_address, ip_network
from typing import NamedTuple

from collexport.protocol.events import InterfaceSelection

# Each address is tried against the routes of this many other nodes.
WITNESSES = 9
_TITLES = {"nccl": "NCCL"}


class RankInterface(NamedTuple):
    """A rank's choice, and where it was made."""

    rank: int
    network: str  # as in a Source
    choice: InterfaceSelection


@dataclass(frozen=True)
class NetworkProblem:
    backend: str
    flaw: str  # a Flaw, `same_address` or `unreachable`
    seats: Sequence[RankInterface]  # the words are about the first
    problem: str
    remedy: str

    @property
    def ranks(self) -> list[int]:
        return sorted(seat.rank for seat in self.seats)


def mistakes(seats: Iterable[RankInterface], has_several_nodes: bool = False) -> list[NetworkProblem]:
    """Nodes count by their network namespace here: containers that share one can use loopback."""
    by_backend = defaultdict(list)
    for seat in sorted(seats, key=lambda seat: seat.rank):
        by_backend[seat.choice.backend].append(seat)
    is_spread = has_several_nodes or len({seat.network for own in by_backend.values() for seat in own}) > 1
    found: list[NetworkProblem] = []
    for own in by_backend.values():
        found += _of_their_own(seat for seat in own if is_spread or seat.choice.flaw == "missing")
        found += _between([seat for seat in own if seat.choice.flaw in (None, "spare")])
    return found


def _of_their_own(seats: Iterable[RankInterface]) -> Iterator[NetworkProblem]:
    by_flaw = defaultdict(list)
    for seat in seats:
        if seat.choice.flaw:
            by_flaw[seat.choice.flaw].append(seat)
    for flaw, same in by_flaw.items():
        first = same[0].choice
        yield NetworkProblem(first.backend, flaw, same, first.problem, first.remedy)


def _between(seats: list[RankInterface]) -> Iterator[NetworkProblem]:
    holders = Counter(address for _, address in {(seat.network, seat.choice.address) for seat in seats})
    if twins := [seat for seat in seats if holders[seat.choice.address] > 1]:
        remedy = (
            "Give the containers the host's network, or addresses of their own; or name another interface"
        )
        yield _mistake("same_address", twins, "and another node has the same address", remedy)

    witnesses = list({seat.network: seat for seat in reversed(seats)}.values())[-WITNESSES:]
    cut_off = {}
    for key, seat in {(seat.network, seat.choice.address): seat for seat in seats}.items():
        others = [witness for witness in witnesses if witness.network != seat.network]
        barred = [witness for witness in others if not _has_route(witness.choice, seat.choice.address)]
        if 2 * len(barred) > len(others):
            cut_off[key] = barred[-1]
    if lone := [seat for seat in seats if (seat.network, seat.choice.address) in cut_off]:
        witness = cut_off[lone[0].network, lone[0].choice.address]
        theirs = f"{witness.choice.interface} ({witness.choice.address})"
        why = f"to which rank {witness.rank} on {theirs} has no route"
        yield _mistake("unreachable", lone, why, "Name an interface that all nodes share")


def _has_route(choice: InterfaceSelection, address: str) -> bool:
    """Only the routes of its own family are listed: neither backend mixes IPv4 and IPv6."""
    return any(ip_address(address) in ip_network(network) for network in choice.routes)


def _mistake(flaw: str, seats: list[RankInterface], why: str, remedy: str) -> NetworkProblem:
    first = seats[0].choice
    title = _TITLES.get(first.backend, first.backend)
    problem = f"{title} will use {first.interface} ({first.address}), {why}"
    return NetworkProblem(
        first.backend, flaw, seats, problem, f"{remedy}, in {first.backend.upper()}_SOCKET_IFNAME."
    )
