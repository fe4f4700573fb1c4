"""Reads this node's interfaces and routes, and the variables that choose among them."""

import os
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Interface, IPv6Interface, ip_address, ip_interface
from itertools import islice
from typing import NamedTuple

from collexport.network import netlink

_UP, _LOOPBACK, _RUNNING = 0x1, 0x8, 0x40
_NAME, _MASTER, _LINK_INFO, _KIND = 3, 10, 18, 1  # attributes of a link
_ADDRESS, _LOCAL, _LABEL = 1, 2, 3  # attributes of an address
_DESTINATION, _OUTPUT_INTERFACE = 1, 4  # attributes of a route
_UNICAST = 1
_ANY_ADDRESS = {socket.AF_INET.value: "0.0.0.0", socket.AF_INET6.value: "::"}
# A node with more is taken to reach every address.
MAX_ROUTES = 512


class Interface(NamedTuple):
    """Describes one address of an interface, or an interface that has no address."""

    name: str
    address: IPv4Interface | IPv6Interface | None
    is_running: bool = True
    kind: str = ""  # loopback, or the driver of a virtual one: veth, bridge, ...
    is_bridge_port: bool = False


class Route(NamedTuple):
    destination: str  # a network
    interface: str


@dataclass(frozen=True)
class Host:
    interfaces: Sequence[Interface]  # in the order of getifaddrs(3): all of IPv4, and then IPv6
    routes: Sequence[Route]
    environment: Mapping[str, str]
    has_rdma: bool = False

    def named(self, name: str) -> Interface | None:
        return next((interface for interface in self.interfaces if interface.name == name), None)

    def interface_with(self, address: str) -> Interface | None:
        """Find the interface that has `address`. A loopback interface has its whole subnet."""
        wanted = ip_address(address.partition("%")[0])
        for interface in self.interfaces:
            if own := interface.address:
                if own.ip == wanted:
                    return interface
                if interface.kind == "loopback" and wanted in own.network:
                    return interface._replace(address=ip_interface(wanted))
        return None


def this_host() -> Host | None:
    """Return None if the interfaces cannot be listed, which needs Linux and a netlink socket."""
    if sys.platform == "linux":
        with suppress(OSError):
            links = _links()
            has_rdma = os.path.isdir(folder := "/sys/class/infiniband") and bool(os.listdir(folder))
            return Host(_with_addresses(links), _routes(links), dict(os.environ), has_rdma)
    return None


def address_toward(host: str) -> str | None:
    """Return this node's address on the route to `host`. Connecting a datagram socket sends nothing."""
    with suppress(OSError, UnicodeError):
        family, *_, address = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM))  # IPv4 first
        with socket.socket(family, socket.SOCK_DGRAM) as route:
            route.connect(address)
            return str(route.getsockname()[0])
    return None


def is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"


def first_bindable(host: str) -> str | None:
    """Resolve `host`, and return the first of its addresses that belongs to this node."""
    with suppress(OSError, UnicodeError):
        for family, kind, _, _, address in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as trial:
                trial.bind(address)
                return str(address[0])
    return None


def _links() -> dict[int, Interface]:
    rows = {index: (flags, attrs) for (_, index, flags), attrs in netlink.rows(netlink.LINKS)}
    kinds = {
        index: _text(netlink.attributes(attrs.get(_LINK_INFO, b"")).get(_KIND, b""))
        for index, (_, attrs) in rows.items()
    }
    return {
        index: Interface(
            name=_text(attrs[_NAME]),
            address=None,
            is_running=bool(flags & _UP and flags & _RUNNING),
            kind="loopback" if flags & _LOOPBACK else kinds[index],
            is_bridge_port=kinds.get(_number(attrs.get(_MASTER, b""))) == "bridge",
        )
        for index, (flags, attrs) in rows.items()
    }


def _with_addresses(links: Mapping[int, Interface]) -> list[Interface]:
    found, bare = [], dict(links)
    for (family, length, index), attrs in netlink.rows(netlink.ADDRESSES):
        if family in _ANY_ADDRESS and (link := links.get(index)):
            address = ip_interface(f"{ip_address(attrs.get(_LOCAL) or attrs[_ADDRESS])}/{length}")
            found.append(link._replace(name=_text(attrs.get(_LABEL, b"")) or link.name, address=address))
            bare.pop(index, None)
    return [*found, *bare.values()]


def _routes(links: Mapping[int, Interface]) -> list[Route]:
    """Return the routes of all routing tables, since a policy rule may choose any table."""
    rows = (
        row for row in netlink.rows(netlink.ROUTES) if row[0][0] in _ANY_ADDRESS and row[0][3] == _UNICAST
    )
    routes = []
    for (family, length, _, _), attrs in islice(rows, MAX_ROUTES):
        destination = ip_address(attrs.get(_DESTINATION) or _ANY_ADDRESS[family])
        link = links.get(_number(attrs.get(_OUTPUT_INTERFACE, b"")))
        routes.append(Route(f"{destination}/{length}", link.name if link else ""))
    return routes + [Route(f"{every}/0", "") for every in _ANY_ADDRESS.values() if len(routes) == MAX_ROUTES]


def _text(value: bytes) -> str:
    return value.partition(b"\0")[0].decode(errors="replace")


def _number(value: bytes) -> int:
    return int.from_bytes(value, sys.byteorder)
