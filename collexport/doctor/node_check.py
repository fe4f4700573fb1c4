"""Checks whether this node's interfaces would work in a job on several nodes. It needs no launcher."""

import socket
from collections.abc import Collection, Sequence

from collexport.doctor.report import Checkup, Place
from collexport.export.text import printable
from collexport.network.host import Host
from collexport.network.interface_selection import BACKENDS, assignment, select_interfaces
from collexport.protocol.events import InterfaceSelection


def place_of(rank: int | None, node: str, host: str, own: Sequence[InterfaceSelection]) -> Place:
    return Place(rank, node, host, {c.backend: {"interface": c.interface, "address": c.address} for c in own})


def run(host: Host, node: str, backends: Collection[str]) -> Checkup:
    own = select_interfaces(host, backends)
    checkup = Checkup([place_of(None, node, socket.gethostname(), own)])
    is_unconnected = all(each.kind == "loopback" or not each.address for each in host.interfaces)
    if is_unconnected:
        checkup.notes.append("This node has only loopback, which does for a job on one node.")
    for choice in own:
        if choice.flaw and not (is_unconnected and choice.flaw == "loopback"):
            condition = "" if choice.flaw == "missing" else "in a job on several nodes, "
            evidence = {name: getattr(choice, name) for name in ("backend", "flaw", "interface", "address")}
            checkup.add_finding("network_config", [], condition + choice.problem, choice.remedy, **evidence)
    return checkup


def exports(host: Host, backends: Collection[str]) -> list[tuple[str | None, str | None]]:
    """Return a line for the shell and a remark for the user, for each backend."""
    lines: list[tuple[str | None, str | None]] = []
    for choice in select_interfaces(host, backends):
        backend = BACKENDS[choice.backend]
        is_users = backend.predict(host).is_users_choice
        if is_users and choice.flaw in (None, "spare"):
            lines.append((None, f"{backend.variable} is left as it is. {printable(choice.problem)}".strip()))
        elif value := backend.suggest(host):
            remark = f"{backend.variable} is replaced: {printable(choice.problem)}." if is_users else None
            lines.append((f"export {assignment(backend.variable, value)}", remark))
        elif choice.flaw == "missing" and is_users:
            remark = "This node has no interface that others could reach."
            lines.append((f"export {backend.variable}=lo", remark))
        else:
            lines.append((None, f"{backend.variable} is not set: no interface here leads to other nodes."))
    return lines
