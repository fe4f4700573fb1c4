"""Reports each backend's interface on this node, any problem with it, and the setting that fixes it."""

import shlex
from collections.abc import Callable, Iterable
from dataclasses import replace
from ipaddress import collapse_addresses, ip_network
from typing import Any, NamedTuple

from collexport.network.backend_rules import (
    GLOO_VARIABLE,
    NCCL_VARIABLE,
    Prediction,
    predict_gloo,
    predict_nccl,
)
from collexport.network.host import Host, Interface, address_toward
from collexport.network.interface_problems import FLAW_TEXTS, deny_prefix, flaw_of, has_default_route
from collexport.protocol.events import InterfaceSelection

# The suggestion for NCCL is a deny list, so that Wi-Fi and unusual names still work.
DENIED = ("lo", "docker", "veth")
# The routes go into each batch. A node with more is taken to reach every address.
MAX_SENT_ROUTES = 16
MAX_LISTED_INTERFACES = 8


class Backend(NamedTuple):
    title: str
    variable: str
    predict: Callable[[Host], Prediction]
    suggest: Callable[[Host], str | None]


def _suggest_for_nccl(host: Host) -> str | None:
    """Suggest the usual deny list, extended by any unusable interface that it would admit on this node."""
    denied = list(DENIED)
    for _ in host.interfaces:
        value = f"^{','.join(denied)}"
        trial = replace(host, environment={**host.environment, NCCL_VARIABLE: value})
        admitted = predict_nccl(trial).interfaces
        wrong = next((interface for interface in admitted if flaw_of(interface, host)), None)
        if wrong is None:
            break
        denied.append(deny_prefix(wrong))
    else:
        admitted = ()
    if admitted:
        return value
    return f"={best.name}" if (best := best_interface(host)) else None


def _suggest_for_gloo(host: Host) -> str | None:
    return best.name if (best := best_interface(host)) else None


BACKENDS = {
    "nccl": Backend("NCCL", NCCL_VARIABLE, predict_nccl, _suggest_for_nccl),
    "gloo": Backend("gloo", GLOO_VARIABLE, predict_gloo, _suggest_for_gloo),
}


def best_interface(host: Host) -> Interface | None:
    """Prefer the interface that leads to MASTER_ADDR, then gloo's own choice, then the default route's."""
    usable = [interface for interface in host.interfaces if flaw_of(interface, host) is None]
    toward = (master := host.environment.get("MASTER_ADDR")) and address_toward(master)
    preferred = [
        *filter(None, [toward and host.interface_with(toward)]),
        *predict_gloo(host).interfaces,
        *(interface for interface in usable if has_default_route(interface, host)),
    ]
    return next((interface for interface in (*preferred, *usable) if interface in usable), None)


def select_interfaces(host: Host, backends: Iterable[str]) -> list[InterfaceSelection]:
    """Return the interface that each of `backends` will select, leaving out those with unknown rules."""
    return [_selection(host, name) for name in BACKENDS if name in backends]


def assignment(variable: str, value: str) -> str:
    """Format an assignment for a shell. A `^` needs no quotes, and is easier to read without them."""
    is_plain = shlex.quote(bare := value.removeprefix("^")) == bare and not value.startswith("=")
    return f"{variable}={value if is_plain else shlex.quote(value)}"


def _selection(host: Host, name: str) -> InterfaceSelection:
    backend = BACKENDS[name]
    prediction = backend.predict(host)
    if not prediction.interfaces:
        problem = f"{backend.title} will find no interface: {prediction.reason}"
        return InterfaceSelection(name, "", "", (), "missing", problem, _remedy(host, backend))
    main = prediction.interfaces[0]
    address = str(main.address.ip) if main.address else ""
    choice = InterfaceSelection(name, main.name, address, _reachable_networks(host, main))
    for interface in prediction.interfaces:
        if flaw := flaw_of(interface, host, prediction.is_by_exact_name):
            flawed = f"{_describe(interface)}, {FLAW_TEXTS[flaw]}"
            also = "" if interface is main else "also "
            problem = f"{backend.title} will {also}use {flawed}: {prediction.reason}"
            is_spare = interface is not main and name == "nccl"  # gloo needs every one of its devices
            flaw = "spare" if is_spare else flaw
            return choice._replace(flaw=flaw, problem=problem, remedy=_remedy(host, backend))
    return choice


def _remedy(host: Host, backend: Backend) -> str:
    value = backend.suggest(host)
    action = f"Set {assignment(backend.variable, value)}" if value else "Connect the node to the others"
    return f"{action}. The node has {_list_interfaces(host)}."


def _reachable_networks(host: Host, interface: Interface) -> list[str]:
    version = interface.address.version if interface.address else 4
    networks: list[Any] = [ip_network(route.destination, strict=False) for route in host.routes]
    merged = [str(net) for net in collapse_addresses(net for net in networks if net.version == version)]
    return merged if len(merged) <= MAX_SENT_ROUTES else ["0.0.0.0/0" if version == 4 else "::/0"]


def _list_interfaces(host: Host) -> str:
    """List the node's interfaces, beginning with those that are up and have an address."""
    firsts = [interface for interface in host.interfaces if host.named(interface.name) is interface]
    firsts.sort(key=lambda interface: not (interface.is_running and interface.address))
    shown = ", ".join(map(_describe, firsts[:MAX_LISTED_INTERFACES]))
    return shown + f" and {len(firsts) - MAX_LISTED_INTERFACES} more" * (len(firsts) > MAX_LISTED_INTERFACES)


def _describe(interface: Interface) -> str:
    facts = [str(interface.address.ip)] if interface.address else ["no address"] * interface.is_running
    return f"{interface.name} ({', '.join(facts + ['down'] * (not interface.is_running))})"
