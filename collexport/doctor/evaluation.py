"""Rank 0's part: it takes the ranks' answers to each step, and says whether to go on."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from collexport.analysis.annotations import Nodes
from collexport.analysis.network_findings import finding_of
from collexport.analysis.rank_names import agree, rank_list
from collexport.doctor import links, tcp_check
from collexport.doctor.node import place_of
from collexport.doctor.report import Check, Checkup, Link
from collexport.network.cross_rank_checks import RankInterface, mistakes
from collexport.protocol.events import InterfaceSelection, RankIdentity
from collexport.report import timestamp

Answers = dict[int, Any]  # by rank

# So many links that seem slow are measured again, with all others at rest.
MAX_SECOND_LOOKS = 4


class Introduction(NamedTuple):
    source: dict[str, Any]  # a Source's fields
    choices: Sequence[Any]
    door: tuple[str, int] | None
    megabits: int


class Attempt(NamedTuple):
    """How a step went on one rank."""

    result: Any = None
    error: str | None = None


class Judge:
    """Each method returns something false when there is no use in going on."""

    def __init__(self, size: int, backend: str) -> None:
        self.checkup = Checkup()
        self._size = size
        self._backend = backend
        self._networks: list[str] = []
        self._megabits: list[int] = []
        self._mistaken: set[int] = set()

    def roll_call(self, answers: Answers) -> dict[str, Any] | None:
        """Who is to knock at whose door."""
        told = {rank: Introduction(*answer) for rank, answer in answers.items()}
        nodes, seats = Nodes(), []
        for rank, introduction in told.items():
            source = nodes.named(RankIdentity(**introduction.source))
            own = [InterfaceSelection(*choice) for choice in introduction.choices]
            self.checkup.ranks.append(place_of(rank, source.node, source.host, own))
            self._networks.append(source.network)
            self._megabits.append(introduction.megabits)
            seats += [RankInterface(rank, source.network, choice) for choice in own]
        is_hopeless = self._note_mistakes(seats)
        if not self._are_all_here(answers, "come") or is_hopeless:
            return None
        pairs = tcp_check.pairs(self._networks)
        doors = [None if rank in self._mistaken else told[rank].door for rank in told]
        return {"pairs": [pair for pair in pairs if doors[pair[1]]], "doors": doors}

    def knocks(self, answers: Answers) -> bool:
        dead = [Link(rank, to, "dead", error=error) for rank, own in answers.items() for to, error in own]
        # A rank on the wrong interface may well lack the way to the others.
        links.add_dead(self.checkup, [link for link in dead if link.source not in self._mistaken])
        return self._are_all_here(answers, "answered") and not dead

    def connection(self, answers: Answers) -> bool:
        if not self._are_all_here(answers, "answered"):
            return False
        if errors := _errors(answers):
            summary = f"{self._backend} cannot connect the ranks: {_commonest(errors)}"
            remedy = "Run again with TORCH_CPP_LOG_LEVEL=INFO, or NCCL_DEBUG=INFO, to see how far it comes."
            self.checkup.add_finding("network_config", [], summary, remedy)
        return not errors

    def token(self, answers: Answers) -> bool:
        """A result is whether each token was right, and how many came."""
        if not self._are_all_here(answers, "answered"):
            return False
        attempts = {rank: Attempt(*answer) for rank, answer in answers.items()}
        if errors := _errors(answers):
            fewest = min(attempts[rank].result[1] for rank in errors)
            first = [rank for rank in errors if attempts[rank].result[1] == fewest]
            links.add_dead(
                self.checkup, [Link((r - 1) % self._size, r, "dead", error=errors[r]) for r in first]
            )
        wrong = [rank for rank, attempt in attempts.items() if not attempt.error and not attempt.result[0]]
        return self._note_check("token round the ring", range(self._size), wrong, bool(errors))

    def measurements(self, answers: Answers, pairs: Sequence[Sequence[int]]) -> bool:
        if not self._are_all_here(answers, "answered"):
            return False
        known, errors, dead = {link.source: link for link in self.checkup.links}, _errors(answers), []
        for source, destination in pairs:
            if error := errors.get(source) or errors.get(destination):
                dead.append(
                    Link(source, destination, "dead", error=f"small messages pass, large ones not ({error})")
                )
            elif (link := known.get(source)) is None:
                self.checkup.links.append(Link(source, destination, "ok", *Attempt(*answers[source]).result))
            else:
                latency, speed = Attempt(*answers[source]).result
                link.latency_seconds = min(latency, link.latency_seconds or latency)
                link.bytes_per_second = max(speed, link.bytes_per_second or speed)
        links.add_dead(self.checkup, dead)
        self.checkup.links.sort(key=lambda link: link.source)
        return not dead

    def suspects(self) -> list[tuple[int, int]]:
        return [(link.source, link.destination) for link, _ in self._slow()[:MAX_SECOND_LOOKS]]

    def sums(self, answers: Answers, group: Sequence[int] | None) -> bool:
        if not self._are_all_here(answers, "answered"):
            return False
        members = group or range(self._size)
        if errors := _errors(answers):
            summary = f"an all-reduce of {rank_list(members)} does not end: {_commonest(errors)}"
            self.checkup.add_finding(
                "hang", [], summary, "Try smaller groups, with --group, to find the link."
            )
        wrong = [rank for rank, answer in answers.items() if Attempt(*answer).result is False]
        return self._note_check("all-reduce", members, wrong, bool(errors))

    def conclude(self) -> Checkup:
        links.add_slow(self.checkup, self._slow())
        return self.checkup

    def _slow(self) -> list[tuple[Link, str]]:
        return links.slow_ones(self.checkup.links, self._networks, self._megabits)

    def _note_mistakes(self, seats: list[RankInterface]) -> bool:
        """Whether the backend cannot even start. A mistake in one that is not under test is only a note."""
        nodes = {place.rank or 0: place.node for place in self.checkup.ranks}
        found = mistakes(seats)
        for mistake in found:
            finding = finding_of(mistake, nodes, timestamp(datetime.now()))
            if mistake.backend != self._backend:
                self.checkup.notes.append(f"If the job also uses {mistake.backend}: {finding.summary}.")
                continue
            self.checkup.findings.append(finding)
            self._mistaken.update(mistake.ranks if mistake.flaw != "spare" else ())
        return any(m.backend == self._backend and m.flaw not in ("spare", "bridge", "veth") for m in found)

    def _note_check(self, name: str, ranks: Sequence[int], wrong: list[int], has_failed: bool) -> bool:
        self.checkup.checks.append(Check(name, list(ranks), not (wrong or has_failed)))
        if wrong:  # they have received it, which does not show who has spoiled it
            summary = f"the {name} of {rank_list(ranks)} gave a wrong result on {rank_list(wrong)}"
            self.checkup.add_finding(
                "mismatch", [], summary, "Try smaller groups, with --group, to find the node."
            )
        return not has_failed

    def _are_all_here(self, answers: Answers, verb: str) -> bool:
        if absent := [rank for rank in range(self._size) if rank not in answers]:
            self.checkup.doubt = (
                f"the checkup is incomplete: {rank_list(absent)} {agree(absent, 'has')} not {verb} in time. "
                "Check that the launcher runs there and reaches MASTER_ADDR, or raise --timeout"
            )
        return not absent


def _errors(answers: Answers) -> dict[int, str]:
    return {rank: error for rank, answer in answers.items() if (error := Attempt(*answer).error)}


def _commonest(errors: dict[int, str]) -> str:
    """A time limit says least."""
    counts = Counter(errors.values())
    return max(counts, key=lambda error: (not error.startswith("no answer"), counts[error]))
