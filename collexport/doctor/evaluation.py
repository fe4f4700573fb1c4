"""Evaluates the ranks' answers to each step on rank 0, and decides whether the checkup goes on."""

import math
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from collexport.analysis.network_findings import finding_of
from collexport.analysis.rank_metadata import Nodes
from collexport.analysis.rank_names import agree, rank_list
from collexport.doctor import link_findings, pairing, tcp_check
from collexport.doctor.node_check import place_of
from collexport.doctor.report import Check, Checkup, Link
from collexport.network.cross_rank_checks import RankInterface, find_problems
from collexport.protocol.events import InterfaceSelection, RankIdentity
from collexport.report import timestamp

Answers = dict[int, Any]  # by rank

# Up to this many links that seem slow are measured again, while all others are idle.
MAX_REMEASURED = 4


class RankSetup(NamedTuple):
    source: dict[str, Any]  # the fields of a RankIdentity
    interfaces: Sequence[Any]
    listener: tuple[str, int] | None
    megabits: int


class StepResult(NamedTuple):
    """Holds one rank's result of a step, or its error."""

    result: Any = None
    error: str | None = None


class Evaluator:
    """Each `on_*` method takes the answers to one step, and returns a false value to end the checkup."""

    def __init__(self, size: int, backend: str) -> None:
        self.checkup = Checkup()
        self._size = size
        self._backend = backend
        self._networks: list[str] = []
        self._megabits: list[int] = []
        self._misconfigured: set[int] = set()
        self._rails: dict[pairing.Pair, float] = {}  # the least bytes per second that each has carried

    def on_setup(self, answers: Answers) -> dict[str, Any] | None:
        """Check the ranks' interfaces, and plan which ranks try a TCP connection to which."""
        setups = {rank: RankSetup(*answer) for rank, answer in answers.items()}
        nodes, interfaces = Nodes(), []
        for rank, setup in setups.items():
            source = nodes.named(RankIdentity(**setup.source))
            own = [InterfaceSelection(*choice) for choice in setup.interfaces]
            self.checkup.ranks.append(place_of(rank, source.node, source.host, own))
            self._networks.append(source.network)
            self._megabits.append(setup.megabits)
            interfaces += [RankInterface(rank, source.network, choice) for choice in own]
        cannot_start = self._add_interface_problems(interfaces)
        if not self._require_all(answers, "come") or cannot_start:
            return None
        pairs = tcp_check.pairs(self._networks)
        listeners = [None if rank in self._misconfigured else setups[rank].listener for rank in setups]
        return {"pairs": [pair for pair in pairs if listeners[pair[1]]], "listeners": listeners}

    def on_tcp_check(self, answers: Answers) -> bool:
        dead = [Link(rank, to, "dead", error=error) for rank, own in answers.items() for to, error in own]
        # A rank on the wrong interface may well have no route to the others.
        unexplained = [link for link in dead if link.source not in self._misconfigured]
        link_findings.add_dead(self.checkup, unexplained)
        return self._require_all(answers) and not dead

    def on_connected(self, answers: Answers) -> bool:
        if not self._require_all(answers):
            return False
        if errors := _errors(answers):
            summary = f"{self._backend} cannot connect the ranks: {_main_error(errors)}"
            remedy = "Run again with TORCH_CPP_LOG_LEVEL=INFO, or NCCL_DEBUG=INFO, to see how far it comes."
            self.checkup.add_finding("network_config", [], summary, remedy)
        return not errors

    def on_token_passed(self, answers: Answers) -> bool:
        """A rank's result is whether all its tokens were right, and how many of them arrived."""
        if not self._require_all(answers):
            return False
        results = {rank: StepResult(*answer) for rank, answer in answers.items()}
        if errors := _errors(answers):
            fewest = min(results[rank].result[1] for rank in errors)
            first = [rank for rank in errors if results[rank].result[1] == fewest]
            dead = [Link((rank - 1) % self._size, rank, "dead", error=errors[rank]) for rank in first]
            link_findings.add_dead(self.checkup, dead)
        wrong = [rank for rank, step in results.items() if not step.error and not step.result[0]]
        return self._add_check("token round the ring", range(self._size), wrong, bool(errors))

    def plan_measurements(self) -> tuple[list[list[pairing.Pair]], list[pairing.Pair]]:
        """Return the rounds of links to measure, and those of the links that join equal local ranks."""
        rail_rounds = pairing.rail_rounds([place.node for place in self.checkup.ranks])
        self._rails = {pair: math.inf for pairs in rail_rounds for pair in pairs}
        rest = (
            [p for p in pairs if p not in self._rails] for pairs in pairing.ring_rounds(range(self._size))
        )
        return [*filter(None, rest), *rail_rounds], list(self._rails)

    def on_measured(self, answers: Answers, pairs: Sequence[Sequence[int]]) -> bool:
        if not self._require_all(answers):
            return False
        known = {(link.source, link.destination): link for link in self.checkup.links}
        errors, dead = _errors(answers), []
        for source, destination in pairs:
            if error := errors.get(source) or errors.get(destination):
                reason = f"small messages pass, large ones not ({error})"
                dead.append(Link(source, destination, "dead", error=reason))
                continue
            latency, speed, least_speed = StepResult(*answers[source]).result
            if (pair := (source, destination)) in self._rails:
                self._rails[pair] = min(self._rails[pair], least_speed)
            if (link := known.get(pair)) is None:
                self.checkup.links.append(Link(source, destination, "ok", latency, speed))
            else:
                link.latency_seconds = min(latency, link.latency_seconds or latency)
                link.bytes_per_second = max(speed, link.bytes_per_second or speed)
        link_findings.add_dead(self.checkup, dead)
        self.checkup.links.sort(key=lambda link: (link.source, link.destination))
        return not dead

    def links_to_remeasure(self) -> list[tuple[int, int]]:
        return [(link.source, link.destination) for link, _ in self._slow()[:MAX_REMEASURED]]

    def on_all_reduce(self, answers: Answers, group: Sequence[int] | None) -> bool:
        if not self._require_all(answers):
            return False
        members = group or range(self._size)
        if errors := _errors(answers):
            summary = f"an all-reduce of {rank_list(members)} does not end: {_main_error(errors)}"
            remedy = "Try smaller groups, with --group, to find the link."
            self.checkup.add_finding("hang", [], summary, remedy)
        wrong = [rank for rank, answer in answers.items() if StepResult(*answer).result is False]
        return self._add_check("all-reduce", members, wrong, bool(errors))

    def conclude(self) -> Checkup:
        link_findings.add_slow(self.checkup, self._slow())
        return self.checkup

    def _slow(self) -> list[tuple[Link, str]]:
        return link_findings.find_slow(self.checkup.links, self._networks, self._megabits, self._rails)

    def _add_interface_problems(self, interfaces: list[RankInterface]) -> bool:
        """Return whether the backend cannot start. A problem of the other backend is only a note."""
        nodes = {place.rank or 0: place.node for place in self.checkup.ranks}
        found = find_problems(interfaces)
        for problem in found:
            finding = finding_of(problem, nodes, timestamp(datetime.now()))
            if problem.backend != self._backend:
                self.checkup.notes.append(f"If the job also uses {problem.backend}: {finding.summary}.")
                continue
            self.checkup.findings.append(finding)
            self._misconfigured.update(problem.ranks if problem.flaw != "spare" else ())
        return any(p.backend == self._backend and p.flaw not in ("spare", "bridge", "veth") for p in found)

    def _add_check(self, name: str, ranks: Sequence[int], wrong: list[int], has_failed: bool) -> bool:
        self.checkup.checks.append(Check(name, list(ranks), not (wrong or has_failed)))
        if wrong:  # Receiving a wrong result does not show who corrupted it, so no rank is blamed.
            summary = f"the {name} of {rank_list(ranks)} gave a wrong result on {rank_list(wrong)}"
            remedy = "Try smaller groups, with --group, to find the node."
            self.checkup.add_finding("mismatch", [], summary, remedy)
        return not has_failed

    def _require_all(self, answers: Answers, verb: str = "answered") -> bool:
        if absent := [rank for rank in range(self._size) if rank not in answers]:
            self.checkup.error = (
                f"the checkup is incomplete: {rank_list(absent)} {agree(absent, 'has')} not {verb} in time. "
                "Check that the launcher runs there and reaches MASTER_ADDR, or raise --timeout"
            )
        return not absent


def _errors(answers: Answers) -> dict[int, str]:
    return {rank: error for rank, answer in answers.items() if (error := StepResult(*answer).error)}


def _main_error(errors: dict[int, str]) -> str:
    """Return the most common error. A timeout explains least, so any other error is preferred."""
    counts = Counter(errors.values())
    return max(counts, key=lambda error: (not error.startswith("no answer"), counts[error]))
