"""Finds problems among the interfaces that the ranks have chosen. It does no I/O, so the hub can use it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from ipaddress import ip_address, ip_network
from typing import NamedTuple

from collexport.protocol.events import InterfaceSelection

# Each address is tried against the routes of this many other nodes.
MAX_COMPARED_NODES = 9
_TITLES = {"nccl": "NCCL"}


class RankInterface(NamedTuple):
    """Holds the interface that one rank has chosen for one backend."""

    rank: int
    network: str  # the network namespace, as in RankIdentity
    choice: InterfaceSelection


@dataclass(frozen=True)
class NetworkProblem:
    backend: str
    flaw: str  # a Flaw, `same_address` or `unreachable`
    interfaces: Sequence[RankInterface]  # `problem` and `remedy` describe the first
    problem: str
    remedy: str

    @property
    def ranks(self) -> list[int]:
        return sorted(each.rank for each in self.interfaces)


def find_problems(
    interfaces: Iterable[RankInterface], has_several_nodes: bool = False
) -> list[NetworkProblem]:
    """A node here is a network namespace, since containers that share one can use loopback."""
    by_backend = defaultdict(list)
    for each in sorted(interfaces, key=lambda each: each.rank):
        by_backend[each.choice.backend].append(each)
    is_spread = has_several_nodes or len({each.network for own in by_backend.values() for each in own}) > 1
    found: list[NetworkProblem] = []
    for own in by_backend.values():
        found += _local_problems(each for each in own if is_spread or each.choice.flaw == "missing")
        found += _problems_between_nodes([each for each in own if each.choice.flaw in (None, "spare")])
    return found


def _local_problems(interfaces: Iterable[RankInterface]) -> Iterator[NetworkProblem]:
    by_flaw = defaultdict(list)
    for each in interfaces:
        if each.choice.flaw:
            by_flaw[each.choice.flaw].append(each)
    for flaw, same in by_flaw.items():
        first = same[0].choice
        yield NetworkProblem(first.backend, flaw, same, first.problem, first.remedy)


def _problems_between_nodes(interfaces: list[RankInterface]) -> Iterator[NetworkProblem]:
    endpoints = {(each.network, each.choice.address): each for each in interfaces}
    nodes_by_address = Counter(address for _, address in endpoints)
    if duplicates := [each for each in interfaces if nodes_by_address[each.choice.address] > 1]:
        fix = "Give the containers the host's network, or addresses of their own; or name another interface"
        yield _problem("same_address", duplicates, "and another node has the same address", fix)

    peers = list({each.network: each for each in reversed(interfaces)}.values())[-MAX_COMPARED_NODES:]
    unreachable_from = {}
    for key, each in endpoints.items():
        others = [peer for peer in peers if peer.network != each.network]
        without_route = [peer for peer in others if not _has_route(peer.choice, each.choice.address)]
        if 2 * len(without_route) > len(others):
            unreachable_from[key] = without_route[-1]
    if isolated := [each for each in interfaces if (each.network, each.choice.address) in unreachable_from]:
        peer = unreachable_from[isolated[0].network, isolated[0].choice.address]
        theirs = f"{peer.choice.interface} ({peer.choice.address})"
        why = f"to which rank {peer.rank} on {theirs} has no route"
        yield _problem("unreachable", isolated, why, "Name an interface that all nodes share")


def _has_route(choice: InterfaceSelection, address: str) -> bool:
    """`choice` lists only the routes of its own IP version, since neither backend mixes IPv4 and IPv6."""
    return any(ip_address(address) in ip_network(network) for network in choice.routes)


def _problem(flaw: str, interfaces: list[RankInterface], why: str, fix: str) -> NetworkProblem:
    first = interfaces[0].choice
    title = _TITLES.get(first.backend, first.backend)
    problem = f"{title} will use {first.interface} ({first.address}), {why}"
    remedy = f"{fix}, in {first.backend.upper()}_SOCKET_IFNAME."
    return NetworkProblem(first.backend, flaw, interfaces, problem, remedy)
