"""Hands a rank's batches to its node's agent, and starts that agent if the node has none."""

import json
import os
import signal
import socket
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress

from collexport import processes
from collexport.probe.transport.discovery import Address
from collexport.probe.transport.launcher import start_agent
from collexport.protocol import local, wire
from collexport.protocol.events import Batch, JobInfo, RankIdentity
from collexport.protocol.local import Answer, Hello, HubError

# The agent needs this much longer than the hub, so that it is the one to say why the hub does not answer.
AGENT_SECONDS = 3.0
# Each start doubles the pause before the next, so that an agent which cannot run costs the job nothing.
FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.25, 60.0
# The first connection may be made on the training thread.
FIRST_CONNECT_SECONDS = 0.1


class AgentLink:
    def __init__(
        self,
        address: Address,
        first_reply_seconds: float,
        job: JobInfo,
        source: RankIdentity,
        descriptors: Mapping[str, int],
    ) -> None:
        """It takes over the `descriptors`, which are named as in a Hello."""
        self.address = address
        self.due_ns: int | None = None
        self._hello = Hello(address.url, address.token, first_reply_seconds, vars(job), vars(source), 0, ())
        self._position = source.origin
        self._descriptors = dict(descriptors)
        with suppress(AttributeError, OSError):
            self._descriptors["process"] = os.pidfd_open(os.getpid())
        of_job = (address.url, job.name, job.launch) if address.is_shared else ()
        self._name = local.socket_name(address.token, local.node_key(source.node), *of_job)
        self._connection: tuple[socket.socket, local.MessageReader] | None = None
        self._unwritten = memoryview(b"")
        self._is_answered = True
        self._held: list[int] = []  # the agent's connections to the hub
        self._agent_pid: int | None = None
        self._children: list[int] = []  # each has forked an agent
        self._opening: list[socket.socket] = []  # a fork may come before these are connected or handed over
        self._may_start_at, self._pause_seconds = 0.0, FIRST_PAUSE_SECONDS
        with suppress(OSError):  # Descriptors in transit outlive their sender, so the rank may now die.
            self._connect(FIRST_CONNECT_SECONDS)

    def send(self, batch: Batch, logged: str, etag: str) -> wire.Reply:
        """Raises HubError. The next call must then bring the same batch."""
        self._children = list(filter(_is_unreaped, self._children))
        try:
            try:
                answer = self._ask(batch, logged, etag)
            except (ConnectionError, TimeoutError) as error:
                if isinstance(error, TimeoutError) and not self._kill_stopped_agent():
                    raise
                self._disconnect()
                answer = self._ask(batch, logged, etag)
        except OSError as error:
            reason = error.strerror or str(error)
            if self.address.hosts_agent:
                raise HubError(reason, "unreachable") from error
            raise HubError(f"this node's agent does not answer: {reason}") from error
        self._agent_pid, self.due_ns = answer.agent_pid, answer.due_ns
        if answer.error:
            raise HubError(*answer.error)
        self._position, self._hello = batch.end_position, self._hello._replace(first_reply_seconds=0)
        return wire.reply_from(answer.reply)

    def close(self) -> None:
        """A forked child closes its copies with this too, so it must take no lock."""
        self._disconnect()
        self._hold([])
        for each in self._opening:
            each.close()
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def _ask(self, batch: Batch, logged: str, etag: str) -> Answer:
        """After a timeout, it goes on where it had stopped."""
        connection, reader = self._connection or self._connect(AGENT_SECONDS)
        connection.settimeout(max(self._hello.first_reply_seconds, local.REPLY_SECONDS) + AGENT_SECONDS)
        if self._is_answered:
            body = wire.encode_batch(batch, logged=logged, etag=etag)
            self._unwritten, self._is_answered = memoryview(local.framed(body)), False
        while self._unwritten:
            self._unwritten = self._unwritten[connection.send(self._unwritten, socket.MSG_NOSIGNAL) :]
        body, descriptors = reader.read()
        self._is_answered = True
        if descriptors:
            self._hold(descriptors)
        return Answer(*json.loads(body))

    def _connect(self, seconds: float) -> tuple[socket.socket, local.MessageReader]:
        """A rank that could start the agent is refused only between another's `bind` and `listen`."""
        deadline = time.monotonic() + seconds
        while self._may_start_agent() and time.monotonic() < deadline:
            with suppress(ConnectionRefusedError):
                return self._connect_once()
            time.sleep(0.01)
        return self._connect_once()

    def _connect_once(self) -> tuple[socket.socket, local.MessageReader]:
        with ExitStack() as on_error:
            connection = on_error.enter_context(socket.socket(socket.AF_UNIX))
            self._opening = [connection]
            connection.settimeout(AGENT_SECONDS)
            with ExitStack() as stack:
                listener = None
                if self._may_start_agent():
                    with suppress(OSError):  # Another rank has been first.
                        listener = stack.enter_context(local.listen(self._name))
                        self._opening.append(listener)
                connection.connect(self._name)
                if local.peer_uid(connection) != os.getuid():
                    raise PermissionError("another user has its socket")
                hello = self._hello._replace(position=self._position, descriptors=list(self._descriptors))
                message = local.framed(json.dumps(hello).encode())
                local.send_with_descriptors(connection, message, list(self._descriptors.values()))
                if listener is not None:
                    self._start_agent(listener)
            on_error.pop_all()
        self._connection, self._is_answered = (connection, local.MessageReader(connection)), True
        return self._connection

    def _may_start_agent(self) -> bool:
        return not self.address.hosts_agent and time.monotonic() >= self._may_start_at

    def _start_agent(self, listener: socket.socket) -> None:
        self._may_start_at = time.monotonic() + self._pause_seconds
        self._pause_seconds = min(2 * self._pause_seconds, MAX_PAUSE_SECONDS)
        self._children.append(start_agent(listener.fileno()))

    def _kill_stopped_agent(self) -> bool:
        """Its end of our connection is still open, so the pid is still its own."""
        agent = (
            None if self.address.hosts_agent or not self._agent_pid else processes.process(self._agent_pid)
        )
        if agent is None or agent.state != "T":
            return False
        os.kill(agent.pid, signal.SIGKILL)
        deadline = time.monotonic() + AGENT_SECONDS
        while processes.is_running(agent.pid) and time.monotonic() < deadline:
            time.sleep(0.01)
        return True

    def _disconnect(self) -> None:
        connection, self._connection, self._agent_pid = self._connection, None, None
        if connection is not None:
            connection[0].close()

    def _hold(self, descriptors: list[int]) -> None:
        before, self._held = self._held, descriptors
        for descriptor in before:
            os.close(descriptor)


def _is_unreaped(pid: int) -> bool:
    with suppress(ChildProcessError):
        return os.waitpid(pid, os.WNOHANG)[0] == 0
    return False
