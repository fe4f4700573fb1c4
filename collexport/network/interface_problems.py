"""Recognizes the interfaces that other nodes cannot reach, or most likely cannot."""

import re

from collexport.network.host import Host, Interface
from collexport.protocol.events import Flaw

# Container and VM managers make these bridges. A bridge by another name may hold the node's real address.
_PRIVATE_BRIDGE = re.compile(r"docker|br-(?=[0-9a-f]{12}$)|virbr|podman|cni-podman|lx[cd]br|incusbr")

FLAW_TEXTS: dict[Flaw, str] = {
    "down": "which carries nothing",
    "loopback": "the loopback interface, which other nodes cannot reach",
    "bridge": "a bridge for this node's own containers, which other nodes do not reach",
    "veth": "the host's end of a container's veth, which leads to no other node",
    "link_local": "whose address is only link-local",
}


def flaw_of(interface: Interface, host: Host, is_by_exact_name: bool = False) -> Flaw | None:
    if interface.address is None or not interface.is_running:
        return "down"
    if interface.address.ip.is_loopback:
        return "loopback"
    is_link_local = interface.address.version == 6 and interface.address.ip.is_link_local
    if has_default_route(interface, host) and not is_link_local:
        return None
    if _PRIVATE_BRIDGE.match(interface.name):
        return "bridge"
    if interface.kind == "veth" and (interface.is_bridge_port or is_link_local):
        return "veth"
    # A container's own end may have such a name too, but then there is no better interface beside it.
    if interface.name.startswith("veth") and not is_by_exact_name:
        others = (other for other in host.interfaces if not other.name.startswith("veth"))
        return "veth" if any(flaw_of(other, host) is None for other in others) else None
    return "link_local" if is_link_local else None


def has_default_route(interface: Interface, host: Host) -> bool:
    return any(r.interface == interface.name and r.destination.endswith("/0") for r in host.routes)


def deny_prefix(interface: Interface) -> str:
    """Return a prefix for a deny list, which also covers later interfaces of the same kind."""
    bridge = _PRIVATE_BRIDGE.match(interface.name)
    pair = interface.kind == "veth" and re.match(r"veth|cali|lxc", interface.name)
    return match.group() if (match := bridge or pair) else interface.name
