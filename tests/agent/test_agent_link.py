"""A rank's way to its node's agent."""

import json
import secrets
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from collexport.probe.transport import agent_link
from collexport.probe.transport.discovery import Address
from collexport.protocol import local
from collexport.protocol.events import Batch, Event, JobInfo, RankIdentity
from tests.harness import PATIENCE_SECONDS


def test_a_rank_waits_for_the_rank_that_has_the_agents_name_to_listen(monkeypatch):
    job = JobInfo("job", "launch", 0, 2, 60, 0.05, 60)
    source = RankIdentity(1, "member", "node", "host", 1, "clock", "python")
    batch = Batch(job=job, source=source, until_ns=1, position=0, columns=[()] * len(Event._fields))
    address = Address("http://hub.invalid", secrets.token_hex())

    def answer(listener):
        with listener.accept()[0] as connection:
            reader = local.MessageReader(connection)
            for descriptor in reader.read()[1]:
                socket.close(descriptor)
            reader.read()
            refusal = local.Answer(None, ("the hub's own reason", "other"), 0, None)
            connection.sendall(local.framed(json.dumps(refusal).encode()))

    with socket.socket(socket.AF_UNIX) as first, ThreadPoolExecutor() as agent:
        first.settimeout(PATIENCE_SECONDS)
        first.bind(local.socket_name(address.token, local.node_key(source.node)))
        link = agent_link.AgentLink(address, PATIENCE_SECONDS, job, source, {})
        clock = SimpleNamespace(
            monotonic=lambda: 0, sleep=lambda _: first.listen() or agent.submit(answer, first)
        )
        monkeypatch.setattr(agent_link, "time", clock)
        with pytest.raises(local.HubError, match="the hub's own reason"):
            link.send(batch, "", "")
        link.close()
