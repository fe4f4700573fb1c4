"""What each backend will choose on this node, what is wrong with that, and the setting that mends it."""

import shlex
from collections.abc import Callable, Iterable
from dataclasses import replace
from ipaddress import collapse_addresses, ip_network
from typing import Any, NamedTuple

from collexport.network import gloo, nccl
from collexport.network.host import Host, Interface, address_toward
from collexport.network.interface_problems import WORDS, family_name, flaw_of, is_way_out
from collexport.network.prediction import Prediction, describe, inventory
from collexport.protocol.events import InterfaceSelection

# A deny list, so that Wi-Fi and unusual names still work.
DENIED = ("lo", "docker", "veth")
# The routes go into each batch. A node with more is taken to reach every address.
MAX_SENT_ROUTES = 16


class Backend(NamedTuple):
    title: str
    variable: str
    predict: Callable[[Host], Prediction]
    suggest: Callable[[Host], str | None]


def _for_nccl(host: Host) -> str | None:
    """The usual deny list, with whatever else it would wrongly admit here."""
    denied = list(DENIED)
    for _ in host.interfaces:
        value = f"^{','.join(denied)}"
        trial = replace(host, environment={**host.environment, nccl.VARIABLE: value})
        admitted = nccl.predict(trial).interfaces
        wrong = next((interface for interface in admitted if flaw_of(interface, host)), None)
        if wrong is None:
            break
        denied.append(family_name(wrong))
    else:
        admitted = ()
    if admitted:
        return value
    return f"={best.name}" if (best := best_interface(host)) else None


def _for_gloo(host: Host) -> str | None:
    return best.name if (best := best_interface(host)) else None


BACKENDS = {
    "nccl": Backend("NCCL", nccl.VARIABLE, nccl.predict, _for_nccl),
    "gloo": Backend("gloo", gloo.VARIABLE, gloo.predict, _for_gloo),
}


def best_interface(host: Host) -> Interface | None:
    """The one that leads to the job's first node, else gloo's own choice, else the default route's."""
    sound = [interface for interface in host.interfaces if flaw_of(interface, host) is None]
    toward = (master := host.environment.get("MASTER_ADDR")) and address_toward(master)
    preferred = [
        *filter(None, [toward and host.holder_of(toward)]),
        *gloo.predict(host).interfaces,
        *(interface for interface in sound if is_way_out(interface, host)),
    ]
    return next((interface for interface in (*preferred, *sound) if interface in sound), None)


def choices(host: Host, backends: Iterable[str]) -> list[InterfaceSelection]:
    """For those of the backends whose rules we know."""
    return [_choice(host, name) for name in BACKENDS if name in backends]


def assignment(variable: str, value: str) -> str:
    """For a shell. A `^` needs no quotes, and is easier to read without."""
    is_plain = shlex.quote(bare := value.removeprefix("^")) == bare and not value.startswith("=")
    return f"{variable}={value if is_plain else shlex.quote(value)}"


def _choice(host: Host, name: str) -> InterfaceSelection:
    backend = BACKENDS[name]
    prediction = backend.predict(host)
    if not prediction.interfaces:
        problem = f"{backend.title} will find no interface: {prediction.reason}"
        return InterfaceSelection(name, "", "", (), "missing", problem, _remedy(host, backend))
    main = prediction.interfaces[0]
    address = str(main.address.ip) if main.address else ""
    choice = InterfaceSelection(name, main.name, address, _reach(host, main))
    for interface in prediction.interfaces:
        if flaw := flaw_of(interface, host, prediction.is_by_exact_name):
            also = "" if interface is main else "also "
            problem = (
                f"{backend.title} will {also}use {describe(interface)}, {WORDS[flaw]}: {prediction.reason}"
            )
            is_spare = interface is not main and name == "nccl"  # gloo needs every one of its devices
            flaw = "spare" if is_spare else flaw
            return choice._replace(flaw=flaw, problem=problem, remedy=_remedy(host, backend))
    return choice


def _remedy(host: Host, backend: Backend) -> str:
    value = backend.suggest(host)
    todo = f"Set {assignment(backend.variable, value)}" if value else "Connect the node to the others"
    return f"{todo}. The node has {inventory(host)}."


def _reach(host: Host, interface: Interface) -> list[str]:
    version = interface.address.version if interface.address else 4
    networks: list[Any] = [ip_network(route.destination, strict=False) for route in host.routes]
    reach = [str(net) for net in collapse_addresses(net for net in networks if net.version == version)]
    return reach if len(reach) <= MAX_SENT_ROUTES else ["0.0.0.0/0" if version == 4 else "::/0"]
