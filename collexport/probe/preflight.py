"""Logs a wrong network setting before `init_process_group` can hang on it. It changes no setting."""

import json
import os
from collections import Counter

from collexport.network import launcher_env
from collexport.network.cross_rank_checks import NetworkProblem, RankInterface, find_problems
from collexport.network.host import this_host
from collexport.network.interface_selection import BACKENDS, select_interfaces
from collexport.probe.default_group import World
from collexport.probe.log import warn
from collexport.protocol.events import InterfaceSelection, RankIdentity

_logged: set[str] = set()
_checks = Counter[str]()  # by backend


def predict(backends: set[str]) -> list[InterfaceSelection]:
    host = this_host() if backends & BACKENDS.keys() else None
    return [] if host is None else select_interfaces(host, backends)


def check_alone(backends: set[str], node: str) -> None:
    """Warns of the problems that are certain without asking the other ranks, which may never connect."""
    flawed = [choice for choice in predict(backends) if choice.flaw in ("missing", "loopback")]
    if interfaces := [RankInterface(0, "", choice) for choice in flawed]:
        for problem in find_problems(interfaces, launcher_env.surely_has_several_nodes()):
            _warn_once(problem, node)


def check_with_others(own: list[InterfaceSelection], source: RankIdentity, world: World) -> bool:
    """Returns whether there is a problem. Each rank compares with the first to arrive, so none waits."""
    has_problem = False
    with world.store.on_training_thread():
        for choice in own:
            interfaces = [RankInterface(source.rank, source.network, choice)]
            nodes = {source.rank: source.node}
            # The store outlives a restart, and the group too.
            _checks[choice.backend] += 1
            restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
            topic = f"{choice.backend}/{restarts}/{_checks[choice.backend]}"
            proposal = json.dumps([source.rank, source.network, choice, source.node])
            if not launcher_env.is_one_node(world.size) and (first := world.store.agree(topic, proposal)):
                rank, network, theirs, node = json.loads(first)
                if rank != source.rank:
                    interfaces.append(RankInterface(rank, network, InterfaceSelection(*theirs)))
                    nodes[rank] = node
            for problem in find_problems(interfaces):
                has_problem = True
                if problem.flaw != "spare" and world.store.is_first(f"{topic}/{problem.flaw}") is not False:
                    _warn_once(problem, nodes[problem.interfaces[0].rank])
    return has_problem


def _warn_once(found: NetworkProblem, node: str) -> None:
    if found.problem not in _logged:
        _logged.add(found.problem)
        warn(f"on {node}, {found.problem}. The ranks may never connect.\n  Fix: {found.remedy}")
