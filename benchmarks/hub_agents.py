"""The agents of the hub's benchmark. They speak the real protocol, but compute their sums by formula.

Real agents would need a core for every few thousand ranks.
"""

import asyncio
import gc
import resource
import time
from array import array
from collections import Counter
from contextlib import suppress
from urllib.parse import urlsplit

import numpy as np

from benchmarks.hub_job import JITTER_SHARE, NBYTES, NODE, PAUSE_NS, TRANSFER_SHARE
from collexport.hub.jobs.job import batch_interval_ns
from collexport.protocol import wire
from collexport.protocol.events import NO_PEER, SECOND_NS, Event, Operation
from collexport.sums import arrivals, counts
from collexport.sums.counts import TrafficSums
from collexport.sums.messages import Fetched, NodeHeader, NodeSums, ShardAnswer

LEAD_EVENTS = 4


class Refusal(Exception):
    pass


class Connection:
    def __init__(self, url, token=""):
        self._address, self._token, self._streams = urlsplit(url), token, None

    async def post(self, path, body=b"", headers=""):
        try:
            self._streams = self._streams or await asyncio.open_connection(
                self._address.hostname, self._address.port
            )
            reader, writer = self._streams
            head = f"POST {path} HTTP/1.1\r\nHost: hub\r\nAuthorization: Bearer {self._token}\r\n{headers}"
            writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            length = head.partition(b"content-length:")[2].split()[:1]
            status, text = int(head.split()[1]), await reader.readexactly(int(length[0]) if length else 0)
        except (OSError, asyncio.IncompleteReadError) as error:
            status, text = type(error).__name__, b""
        if status not in (200, 204):
            self.close()
            raise Refusal(str(status))
        return status, text

    def close(self):
        if self._streams:
            self._streams[1].close()
        self._streams = None


class Agent:
    def __init__(self, job, node, url, outcome):
        self._job, self._node, self._hub, self._outcome = job, node, Connection(url), outcome
        self._url, self._ranks = url, np.arange(node * NODE, (node + 1) * NODE)
        self._interval_ns = batch_interval_ns(job.size)
        self._until_ns = self._summed_ns = job.began_ns
        self._tracked = {}  # by rank: the position and the time up to which the hub has had its batches
        self._told_ns = {}  # the same time, for ranks that are no longer tracked
        self._last, self._awaited, self._versions, self._fetched = {}, set(), {}, []
        self._news, self._assignment, self._shard, self._listener = asyncio.Event(), None, None, None

    async def run(self):
        await asyncio.sleep(wire.JOIN_SECONDS_PER_RANK * self._node * NODE)
        # Each node has its own moment within the interval, as real ones have.
        due_ns = self._job.began_ns + self._node * 2654435761 % self._interval_ns
        if self._job.quiet_until_ns:
            await self._count_refusals(self._send_whole())
            if not self._tracked:
                self._hub.close()
            await asyncio.sleep(
                (self._job.quiet_until_ns + due_ns - self._job.began_ns - time.monotonic_ns()) / SECOND_NS
            )
        while True:
            if (now_ns := time.monotonic_ns()) >= due_ns or not self._shard:
                self._until_ns, due_ns = (
                    now_ns,
                    now_ns + self._interval_ns - (now_ns - due_ns) % self._interval_ns,
                )
            await self._count_refusals(self._exchange())
            self._outcome["slowest_reply_ns"] = max(
                self._outcome["slowest_reply_ns"], time.monotonic_ns() - now_ns
            )
            timer = asyncio.get_running_loop().call_at(due_ns / SECOND_NS, self._news.set)
            await self._news.wait()
            self._news.clear()
            timer.cancel()

    async def _count_refusals(self, exchange):
        try:
            await exchange
        except Refusal as refusal:
            self._outcome["refusals"][str(refusal)] += 1

    async def _exchange(self):
        if self._shard is None:
            await self._send_whole()
        if self._shard is not None:
            await self._send_tracked()
            await self._post_sums()
            await self._send_tracked()
            if self._fetched:
                await self._post_sums()
            if not self._tracked:
                self._hub.close()

    async def _send(self, batches, **fields):
        now_ns = time.monotonic_ns()
        bodies = [
            wire.encode_batch(batch, sent_ns=now_ns, echo=None, logged="", **fields) for batch in batches
        ]
        parts = f"{wire.PARTS_HEADER}: {','.join(str(len(body)) for body in bodies)}\r\n"
        replies = wire.decode_replies(
            (await self._hub.post(wire.INGEST_PATH, b"".join(bodies), parts))[1], len(bodies)
        )
        self._interval_ns = int(replies[0].interval_seconds * SECOND_NS)
        return replies

    async def _send_whole(self):
        """A rank's first batch comes from before its first call."""
        job, batches = self._job, []
        since_ns, until_ns = self._summed_ns, self._until_ns if self._told_ns else self._summed_ns
        for rank in self._ranks.tolist():
            first, end = (job.position_at(rank, ns) if self._told_ns else 0 for ns in (since_ns, until_ns))
            columns = (
                job.columns(rank, np.arange(first, end)) if end else np.zeros((len(Event._fields), 0), int)
            )
            columns = [array("q", column.tobytes()) for column in columns]
            batches.append(job.batch(rank, since_ns, until_ns, position=first, columns=columns))
        replies = await self._send(batches)
        if (assignment := replies[-1].assignment) is None:
            self._summed_ns, self._told_ns = until_ns, dict.fromkeys(self._ranks.tolist(), until_ns)
            return
        self._tracked = {
            b.source.rank: None for b, reply in zip(batches, replies, strict=True) if reply.is_tracked
        }
        self._assignment, self._shard = assignment, Connection(assignment.url or self._url, assignment.token)

    async def _listen(self):
        assignment = self._assignment
        connection = Connection(assignment.url or self._url, assignment.token)
        while True:
            try:
                if (await connection.post(f"{wire.ORDERS_PATH}?run={assignment.run_id}&agent={self._node}"))[
                    0
                ] == 200:
                    self._news.set()
            except Refusal:
                await asyncio.sleep(1)

    async def _send_tracked(self):
        due = [rank for rank, sent in self._tracked.items() if sent is None or sent[1] < self._until_ns]
        batches = [self._abridged(rank) for rank in due]
        for batch, reply in zip(
            batches, await self._send(batches, relayed="calls") if due else (), strict=True
        ):
            self._tracked[rank := batch.source.rank], self._told_ns[rank] = (
                (batch.end_position, batch.until_ns),
                batch.until_ns,
            )
            if not reply.is_tracked:
                del self._tracked[rank]

    def _abridged(self, rank):
        """It has the first and the last call on each group, and the end of the call that was open."""
        job, first = self._job, (self._tracked[rank] or (0,))[0]
        end, own_calls = job.position_at(rank, self._until_ns), job.calls - job.world_calls
        last = (end - 1) // 2
        other = last - last % job.calls + (own_calls - 1 if job.is_world(last) else -1)
        calls = {0, own_calls, first // 2, other, last}
        positions = np.array(
            sorted(p for call in calls for p in (2 * call, 2 * call + 1) if first <= p < end), int
        )
        since_ns = max(self._told_ns.get(rank, job.began_ns), self._until_ns - 120 * SECOND_NS)
        columns = [array("q", column.tobytes()) for column in job.columns(rank, positions)]
        places = (positions - first).tolist()
        return job.batch(
            rank, since_ns, self._until_ns, position=first, columns=columns, places=places, length=end - first
        )

    async def _post_sums(self):
        sums, self._fetched, self._summed_ns = self.sums(self._summed_ns, self._until_ns), [], self._until_ns
        self._listener = self._listener or asyncio.create_task(self._listen())
        answer = ShardAnswer.decode((await self._shard.post(wire.SUMS_PATH, sums.encode()))[1])
        self._versions |= answer.versions
        for number, time_ns, rank in answer.last_arrivals.T.tolist():
            self._last[number % (60 * self._job.calls)] = number, rank, time_ns
            self._awaited.discard(number)
        for order in answer.orders:
            self._tracked.setdefault(order.rank, None)
            self._fetched += [self._fetch(order)] if order.until_ns else []

    def sums(self, since_ns, until_ns):
        job, ranks = self._job, np.zeros((counts.ROWS, NODE), np.int64)
        first, last = job.step_at(since_ns), job.step_at(until_ns)
        steps = np.arange(max(first, last - 15), last + 1)[:, None]
        numbers = (steps * job.calls + np.arange(job.calls - job.world_calls, job.calls)).ravel()
        rows = self._last_arrivals(numbers)
        rows = rows[:, (rows[1] > since_ns) & (rows[1] <= until_ns)]
        table = np.vstack([rows, np.array([[NODE], [job.size], [0], [0]]).repeat(rows.shape[1], axis=1)])
        self._awaited.update(rows[0].tolist())

        paused_ns = PAUSE_NS * (max(last, job.sound_steps) - max(first, job.sound_steps))
        busy_ns = max(0, until_ns - since_ns - paused_ns)
        calls = busy_ns * job.calls // SECOND_NS
        ranks[counts.RANK], ranks[counts.CALLS], ranks[counts.EVENTS] = self._ranks, calls, 2 * calls
        ranks[counts.WAITED_NS] = int(busy_ns * JITTER_SHARE / 2) + paused_ns * (self._ranks != job.culprit)
        ranks[counts.IN_CALLS_NS] = ranks[counts.WAITED_NS] + int(busy_ns * TRANSFER_SHARE)
        ranks[[counts.HEARD_NS, counts.MOVED_NS]], ranks[counts.CPU_NS] = (
            until_ns,
            (until_ns - job.began_ns) // 200,
        )
        traffic = []
        for label, share in (("tp", 1 - job.world_calls / job.calls), ("world", job.world_calls / job.calls)):
            count, buckets = int(NODE * calls * share), [0] * counts.BUCKETS
            buckets[3], duration_ns = count, int(NODE * share * TRANSFER_SHARE * busy_ns)
            traffic.append(TrafficSums(int(Operation.ALLREDUCE), label, count * NBYTES, duration_ns, buckets))
        header = NodeHeader(
            self._assignment.run_id, str(self._node), until_ns, traffic, self._fetched, (), self._versions
        )
        return NodeSums(header, ranks, table, np.array(sorted(self._awaited)[-15 * job.calls :], np.int64))

    def _last_arrivals(self, numbers):
        """Returns the first rows of a table of arrivals, among this node's ranks."""
        times_ns = self._job.times_ns(self._ranks[:, None], numbers, 0)
        return np.array([numbers, times_ns.max(axis=0), self._ranks[times_ns.argmax(axis=0)]])

    def _fetch(self, order):
        job = self._job
        first = max(0, order.position, job.position_at(order.rank, order.since_ns) // 2 * 2 - LEAD_EVENTS)
        positions = np.arange(first, max(first, job.position_at(order.rank, order.until_ns)))
        last = self._last_arrivals(positions // 2)[[arrivals.LAST_RANK, arrivals.LAST_NS]]
        for place in np.flatnonzero(job.is_world(positions // 2)):
            number = int(positions[place]) // 2
            known = self._last.get(number % (60 * job.calls), (None,))
            last[:, place] = known[1:] if known[0] == number else (NO_PEER, 0)
        return Fetched(
            order.rank,
            order.until_ns,
            first,
            np.vstack([job.columns(order.rank, positions), last]).T.tolist(),
        )


def run_agents(job, nodes, url, stop, results):
    """Runs in a process of its own until `stop` is set, and then puts what it has seen into `results`."""

    async def main():
        tasks = [asyncio.create_task(Agent(job, node, url, outcome).run()) for node in nodes]
        while not stop.is_set():
            for task in (await asyncio.wait(tasks[:1], timeout=0.5))[0]:
                task.result()
        for task in tasks:
            task.result() if task.done() else task.cancel()

    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    gc.set_threshold(100_000)
    outcome = {"refusals": Counter(), "slowest_reply_ns": 0}
    try:
        with suppress(KeyboardInterrupt):
            asyncio.run(main())
    finally:
        results.put(outcome)
