"""Predicts which interfaces NCCL and gloo will use. NCCL's rules follow the source of NCCL 2.30."""

import os
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple

from collexport.network.host import Host, Interface, first_bindable

NCCL_VARIABLE = "NCCL_SOCKET_IFNAME"
GLOO_VARIABLE = "GLOO_SOCKET_IFNAME"
MAX_NCCL_INTERFACES = 16
_FAMILIES = {"AF_INET": 4, "AF_INET6": 6}
_NCCL_FALLBACKS = ("^docker,lo,virbr", "docker", "lo", "virbr")


class Prediction(NamedTuple):
    interfaces: Sequence[Interface]  # those that it uses, the main one first; none if it will fail
    reason: str  # why those, or why none
    is_users_choice: bool = False
    is_by_exact_name: bool = False


def predict_nccl(host: Host) -> Prediction:
    settings, origins = _nccl_settings(host.environment)
    version = _FAMILIES.get(settings.get("NCCL_SOCKET_FAMILY", ""))
    usable = [i for i in host.interfaces if i.is_running and _has_address(i, version)]
    value = settings.get(NCCL_VARIABLE, "")
    if _is_set(value):
        setting = f"{NCCL_VARIABLE}={value}" + (
            f" in {origins[NCCL_VARIABLE]}" if NCCL_VARIABLE in origins else ""
        )
        is_denial = value.startswith("^")
        if found := _matching(value, usable):
            reason = f"{setting} {'admits' if is_denial else 'names'} it"
            is_exact = not is_denial and found[0].name in _names(value)
            return Prediction(_used_by_nccl(found, host, settings), reason, True, is_exact)
        why = (
            "" if is_denial else f": {'; '.join(_why_unmatched(host, name, value) for name in _names(value))}"
        )
        return Prediction((), f"nothing matches {setting}{why}", True)

    found = _matching("ib", usable) or _in_subnet_of(settings.get("NCCL_COMM_ID", ""), usable)
    found = found or next(filter(None, (_matching(rule, usable) for rule in _NCCL_FALLBACKS)), [])
    if not found:
        return Prediction((), "no interface is up and has an address")
    return Prediction(
        _used_by_nccl(found, host, settings), f"it takes that by itself, with {NCCL_VARIABLE} unset"
    )


def _nccl_settings(environment: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Return NCCL's variables, and the file that set each one, if any. A variable's first value wins."""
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
    """Return each interface that `value` admits once, with its first address."""
    names, is_exact = tuple(_names(value)), value.removeprefix("^").startswith("=")
    found: dict[str, Interface] = {}
    for interface in usable:
        is_listed = not names or (interface.name in names if is_exact else interface.name.startswith(names))
        if is_listed != value.startswith("^"):
            found.setdefault(interface.name, interface)
    return list(found.values())[:MAX_NCCL_INTERFACES]


def _in_subnet_of(comm_id: str, usable: list[Interface]) -> list[Interface]:
    with suppress(ValueError):
        root = ip_address(comm_id.rpartition(":")[0].strip("[]"))
        near = [interface for interface in usable if interface.address and root in interface.address.network]
        return near[:1]
    return []


def _used_by_nccl(found: list[Interface], host: Host, settings: Mapping[str, str]) -> list[Interface]:
    """NCCL bootstraps over the first interface. It uses the others only without InfiniBand or a plugin."""
    net = settings.get("NCCL_NET", "").lower()
    has_better = host.has_rdma and settings.get("NCCL_IB_DISABLE", "0") == "0"
    has_plugin = settings.get("NCCL_NET_PLUGIN", "none").lower() != "none"
    return found if net == "socket" or not (net or has_better or has_plugin) else found[:1]


def _why_unmatched(host: Host, name: str, value: str) -> str:
    prefixed = [] if value.startswith("=") else [i.name for i in host.interfaces if i.name.startswith(name)]
    return _why_unusable(host, prefixed[0] if prefixed else name)


def predict_gloo(host: Host) -> Prediction:
    value = host.environment.get(GLOO_VARIABLE, "")
    return _gloo_by_setting(host, value) if _is_set(value) else _gloo_by_host_name(host)


def _gloo_by_setting(host: Host, value: str) -> Prediction:
    """gloo opens a device on each interface that `value` names, whether or not it is up."""
    setting, found = f"{GLOO_VARIABLE}={value}", []
    for name in value.removesuffix(",").split(","):
        if (interface := host.named(name)) is not None and interface.address is not None:
            found.append(interface)
        elif name.startswith(("^", "=")):
            return Prediction((), f"{setting} is in NCCL's syntax, and gloo takes exact names only", True)
        elif name:
            is_prefix = interface is None and any(other.name.startswith(name) for other in host.interfaces)
            hint = ", and gloo takes no prefixes" * is_prefix
            return Prediction((), f"{setting} cannot be followed: {_why_unusable(host, name)}{hint}", True)
    return Prediction(found, f"{setting} names it", True, True) if found else _gloo_by_host_name(host)


def _gloo_by_host_name(host: Host) -> Prediction:
    name = socket.gethostname()
    address = first_bindable(name)
    if address and (interface := host.interface_with(address)):
        return Prediction([interface], f"the host's name, {name}, resolves to that address")
    reason = f"the host's name, {name}, resolves to none of this node's addresses"
    return Prediction(list(filter(None, [host.interface_with("127.0.0.1")])), reason)


def _is_set(value: str) -> bool:
    """Both backends ignore a value of one character."""
    return len(value) > 1


def _why_unusable(host: Host, name: str) -> str:
    """Explain why a name in a setting gives no interface."""
    if (interface := host.named(name)) is not None:
        return f"{name} has no address that it can use" if interface.is_running else f"{name} is down"
    try:
        holder = host.interface_with(name)
    except ValueError:
        return f"there is no {name}"
    example = f" such as {holder.name}" if holder else ""
    return f"{name} is an address, and not an interface's name{example}"
