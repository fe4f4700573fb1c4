"""Gets a node's batches to the hub: whole in a small job, and otherwise as sums and on demand."""

import secrets
from collections.abc import Callable, Sequence
from time import monotonic_ns
from typing import TYPE_CHECKING, Protocol

from collexport.agent.parts import Part
from collexport.protocol.events import SECOND_NS
from collexport.protocol.local import HubError
from collexport.protocol.wire import JOIN_SECONDS_PER_RANK, Assignment, Reply

if TYPE_CHECKING:
    from collexport.agent.summing.node import SummedNode

Result = Reply | HubError
# The first post shows the hub's clock, the second brings the hub's orders, and the third answers those.
MAX_POSTS = 3
ASKING_NS_PER_RANK = 100_000


class UnknownRun(HubError):
    """The hub has been restarted."""


class Hub(Protocol):
    """Each method blocks. All but `send` raise HubError."""

    def send(self, parts: Sequence[Part]) -> list[Result]: ...

    def release(self) -> None:
        """No rank of this node is tracked now."""

    def assignment(self, run_id: str, rank: int, problem: str) -> Assignment: ...

    def post_sums(self, assignment: Assignment, agent: str, take: Callable[[], bytes]) -> bytes:
        """Calls `take` only once the shard is reached. It also begins to listen for the shard's orders."""

    def stop_listening(self) -> None: ...


class Uplink:
    def __init__(self, hub: Hub, clock: Callable[[], int] = monotonic_ns) -> None:
        self._hub = hub
        self._clock = clock
        self._id = secrets.token_hex(8)
        self._node: SummedNode | None = None
        self._problem = ""  # why the shard was out of reach
        self._is_forgotten = False  # a restarted hub wants the ranks to join again, each at its turn
        self._waits_until_ns = 0

    def exchange(self, parts: Sequence[Part]) -> list[Result]:
        """Returns what has become of each part. Without any, it only sees to the hub's orders."""
        whole = [part for part in parts if not (self._node and self._node.has(part))]
        results = dict(zip(whole, self._hub.send(whole) if whole else [], strict=True))
        for part, result in list(results.items()):
            # The hub has only taken note of the rank, and wants this very batch in the sums.
            if isinstance(result, Reply) and result.assignment and not part.is_observation:
                self._node_for(part, result.assignment).admit(part, result, self._clock())
                del results[part]
        if node := self._node:
            summed = [part for part in parts if part not in results]
            if node.ranks:
                results |= self._exchange_sums(node, [part for part in summed if node.has(part)])
            for part in summed:
                results[part] = results.get(part) or node.reply_for(part, self._clock())
            if not node.ranks and any(isinstance(results[p], Reply) and not p.is_observation for p in whole):
                self._node = None
                self._hub.stop_listening()
        return [results[part] for part in parts]

    def _node_for(self, part: Part, assignment: Assignment) -> "SummedNode":
        from collexport.agent.summing.node import SummedNode

        if self._node is None or not self._node.fits(part):
            self._node = SummedNode(assignment, self._id, part)
        self._is_forgotten, self._waits_until_ns = False, 0
        return self._node

    def _exchange_sums(self, node: "SummedNode", parts: Sequence[Part]) -> dict[Part, Result]:
        results = self._send_tracked(node, parts)
        for _ in range(MAX_POSTS):
            if not self._post_sums(node):
                break
            self._send_tracked(node, [])
            if not node.has_urgent_news:
                break
        if not node.tracks_any:
            self._hub.release()
        return results

    def _send_tracked(self, node: "SummedNode", parts: Sequence[Part]) -> dict[Part, Result]:
        direct, results = node.add(parts, self._clock()), {}
        replies = self._hub.send([sent for _, sent in direct]) if direct else []
        for (given, sent), result in zip(direct, replies, strict=True):
            if isinstance(result, Reply):
                node.take_reply(sent, result)
            if given is not None:
                results[given] = result
        return results

    def _post_sums(self, node: "SummedNode") -> bool:
        """Sums are sent at most once, since twice they would count twice."""
        sent_ns = 0

        def take() -> bytes:
            nonlocal sent_ns
            body, sent_ns = node.take_sums(self._clock()), self._clock()
            return body

        if not self._has_shard(node):
            return False
        try:
            node.take_answer(self._hub.post_sums(node.assignment, self._id, take), sent_ns, self._clock())
        except (HubError, LookupError, TypeError, ValueError) as error:
            self._problem = str(error) if getattr(error, "failure", "") == "unreachable" else ""
            node.assignment = node.assignment._replace(url=None)
            return False
        return True

    def _has_shard(self, node: "SummedNode") -> bool:
        """Asks the hub for the shard if that has failed. A large job's agents must not all ask at once."""
        now_ns, rank = self._clock(), min(node.ranks, default=0)
        if node.assignment.url is not None or now_ns < self._waits_until_ns:
            return node.assignment.url is not None
        if self._is_forgotten:
            self._is_forgotten = False
            node.suspend()
            return False
        self._waits_until_ns = now_ns + ASKING_NS_PER_RANK * node.job["world_size"]
        try:
            node.assignment = self._hub.assignment(node.assignment.run_id, rank, self._problem)
        except UnknownRun:
            self._is_forgotten, self._waits_until_ns = (
                True,
                now_ns + int(JOIN_SECONDS_PER_RANK * rank * SECOND_NS),
            )
        except (HubError, TypeError, ValueError):
            return False
        return node.assignment.url is not None
