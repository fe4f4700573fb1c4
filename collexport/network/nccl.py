"""NCCL's rules for its sockets. Read in the source of NCCL 2.30."""

import os
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address

from collexport.network.host import Host, Interface
from collexport.network.prediction import Prediction, is_set, why_not

VARIABLE = "NCCL_SOCKET_IFNAME"
MAX_INTERFACES = 16
_FAMILIES = {"AF_INET": 4, "AF_INET6": 6}
_LAST_RESORTS = ("^docker,lo,virbr", "docker", "lo", "virbr")


def predict(host: Host) -> Prediction:
    settings, origins = _settings(host.environment)
    version = _FAMILIES.get(settings.get("NCCL_SOCKET_FAMILY", ""))
    usable = [i for i in host.interfaces if i.is_running and _has_address(i, version)]
    value = settings.get(VARIABLE, "")
    if is_set(value):
        setting = f"{VARIABLE}={value}" + (f" in {origins[VARIABLE]}" if VARIABLE in origins else "")
        is_denial = value.startswith("^")
        if found := _matching(value, usable):
            reason = f"{setting} {'admits' if is_denial else 'names'} it"
            is_exact = not is_denial and found[0].name in _names(value)
            return Prediction(_as_used(found, host, settings), reason, True, is_exact)
        why = "" if is_denial else f": {'; '.join(_why_not(host, name, value) for name in _names(value))}"
        return Prediction((), f"nothing matches {setting}{why}", True)

    found = _matching("ib", usable) or _in_subnet_of(settings.get("NCCL_COMM_ID", ""), usable)
    found = found or next(filter(None, (_matching(rule, usable) for rule in _LAST_RESORTS)), [])
    if not found:
        return Prediction((), "no interface is up and has an address")
    return Prediction(_as_used(found, host, settings), f"it takes that by itself, with {VARIABLE} unset")


def _settings(environment: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """With the file that each comes from, if any. The first value of a variable stands."""
    settings, origins = dict(environment), {}
    home = environment.get("HOME")
    own = environment.get("NCCL_CONF_FILE") or (home and os.path.join(home, ".nccl.conf"))
    for path in filter(None, [own, "/etc/nccl.conf"]):
        with suppress(OSError), open(path, errors="replace") as file:
            for line in file:
                name, equals, value = line.rstrip("\r\n").partition("=")
                if equals and name not in settings:
                    settings[name], origins[name] = value, path
    return settings, origins


def _has_address(interface: Interface, version: int | None) -> bool:
    address = interface.address
    return address is not None and version in (None, address.version) and str(address.ip) != "::1"


def _names(value: str) -> list[str]:
    entries = value.removeprefix("^").removeprefix("=").split(",")
    return [name for entry in entries if (name := entry.partition(":")[0])]


def _matching(value: str, usable: list[Interface]) -> list[Interface]:
    """Each interface once, with its first address."""
    names, is_exact = tuple(_names(value)), value.removeprefix("^").startswith("=")
    found: dict[str, Interface] = {}
    for interface in usable:
        is_listed = not names or (interface.name in names if is_exact else interface.name.startswith(names))
        if is_listed != value.startswith("^"):
            found.setdefault(interface.name, interface)
    return list(found.values())[:MAX_INTERFACES]


def _in_subnet_of(comm_id: str, usable: list[Interface]) -> list[Interface]:
    with suppress(ValueError):
        root = ip_address(comm_id.rpartition(":")[0].strip("[]"))
        near = [interface for interface in usable if interface.address and root in interface.address.network]
        return near[:1]
    return []


def _as_used(found: list[Interface], host: Host, settings: Mapping[str, str]) -> list[Interface]:
    """The ranks meet on the first. Only without InfiniBand or a plugin does their data use them all."""
    net = settings.get("NCCL_NET", "").lower()
    has_better = host.has_rdma and settings.get("NCCL_IB_DISABLE", "0") == "0"
    has_plugin = settings.get("NCCL_NET_PLUGIN", "none").lower() != "none"
    return found if net == "socket" or not (net or has_better or has_plugin) else found[:1]


def _why_not(host: Host, name: str, value: str) -> str:
    begun = [] if value.startswith("=") else [i.name for i in host.interfaces if i.name.startswith(name)]
    return why_not(host, begun[0] if begun else name)
