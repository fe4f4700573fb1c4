"""Logs a wrong network setting before `init_process_group` can hang on it. It changes none."""

import json
import os
from collections import Counter

from collexport.network import launcher
from collexport.network.cross_rank_checks import NetworkProblem, RankInterface, mistakes
from collexport.network.host import this_host
from collexport.network.interface_selection import BACKENDS, choices
from collexport.probe.default_group import World
from collexport.probe.log import warn
from collexport.protocol.events import InterfaceSelection, RankIdentity

_said: set[str] = set()
_checks = Counter[str]()  # by backend


def predict(backends: set[str]) -> list[InterfaceSelection]:
    host = this_host() if backends & BACKENDS.keys() else None
    return [] if host is None else choices(host, backends)


def check_alone(backends: set[str], node: str) -> None:
    """What is certain without a word with the other ranks, which may never come."""
    seats = [
        RankInterface(0, "", choice) for choice in predict(backends) if choice.flaw in ("missing", "loopback")
    ]
    if seats:
        for mistake in mistakes(seats, launcher.surely_has_several_nodes()):
            _say(mistake, node)


def check_with_others(own: list[InterfaceSelection], source: RankIdentity, world: World) -> bool:
    """Each rank compares its choice with that of the first to come, so nobody waits for another."""
    has_mistake = False
    with world.store.on_training_thread():
        for choice in own:
            seats, nodes = [RankInterface(source.rank, source.network, choice)], {source.rank: source.node}
            # The store outlives a restart, and the group too.
            _checks[choice.backend] += 1
            restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
            topic = f"{choice.backend}/{restarts}/{_checks[choice.backend]}"
            told = json.dumps([source.rank, source.network, choice, source.node])
            if not launcher.is_one_node(world.size) and (first := world.store.agree(topic, told)):
                rank, network, theirs, node = json.loads(first)
                if rank != source.rank:
                    seats.append(RankInterface(rank, network, InterfaceSelection(*theirs)))
                    nodes[rank] = node
            for mistake in mistakes(seats):
                has_mistake = True
                if mistake.flaw != "spare" and world.store.is_first(f"{topic}/{mistake.flaw}") is not False:
                    _say(mistake, nodes[mistake.seats[0].rank])
    return has_mistake


def _say(mistake: NetworkProblem, node: str) -> None:
    if mistake.problem not in _said:
        _said.add(mistake.problem)
        warn(f"on {node}, {mistake.problem}. The ranks may never connect.\n  Fix: {mistake.remedy}")
