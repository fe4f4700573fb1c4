"""One node by itself, judged as a part of a job on several."""

import socket
from collections.abc import Collection, Sequence

from collexport.doctor.report import Checkup, Place
from collexport.export.text import printable
from collexport.network.host import Host
from collexport.network.interface_selection import BACKENDS, assignment, choices
from collexport.protocol.events import InterfaceSelection


def place_of(rank: int | None, node: str, host: str, own: Sequence[InterfaceSelection]) -> Place:
    return Place(rank, node, host, {c.backend: {"interface": c.interface, "address": c.address} for c in own})


def examine(host: Host, node: str, backends: Collection[str]) -> Checkup:
    own = choices(host, backends)
    checkup = Checkup([place_of(None, node, socket.gethostname(), own)])
    is_unconnected = all(
        interface.kind == "loopback" or not interface.address for interface in host.interfaces
    )
    if is_unconnected:
        checkup.notes.append("This node has only loopback, which does for a job on one node.")
    for choice in own:
        if choice.flaw and not (is_unconnected and choice.flaw == "loopback"):
            summary = (
                choice.problem if choice.flaw == "missing" else f"in a job on several nodes, {choice.problem}"
            )
            evidence = {name: getattr(choice, name) for name in ("backend", "flaw", "interface", "address")}
            checkup.add_finding("network_config", [], summary, choice.remedy, **evidence)
    return checkup


def exports(host: Host, backends: Collection[str]) -> list[tuple[str | None, str | None]]:
    """For each backend a line for the shell, and a remark for the user."""
    lines: list[tuple[str | None, str | None]] = []
    for choice in choices(host, backends):
        backend = BACKENDS[choice.backend]
        is_users = backend.predict(host).is_users_choice
        if is_users and choice.flaw in (None, "spare"):
            lines.append((None, f"{backend.variable} is left as it is. {printable(choice.problem)}".strip()))
        elif value := backend.suggest(host):
            remark = f"{backend.variable} is replaced: {printable(choice.problem)}." if is_users else None
            lines.append((f"export {assignment(backend.variable, value)}", remark))
        elif choice.flaw == "missing" and is_users:
            lines.append(
                (f"export {backend.variable}=lo", "This node has no interface that others could reach.")
            )
        else:
            lines.append((None, f"{backend.variable} is not set: no interface here leads to other nodes."))
    return lines
