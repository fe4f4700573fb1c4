"""Declares each setting once, with its default, its allowed values and its parser."""

import math
import os
import socket
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any
from urllib.parse import urlsplit

PREFIX = "COLLEXPORT_"
DEFAULT_LISTEN = "127.0.0.1:10074"
MAX_NAME_LENGTH = 200
# A webhook's URL may carry a long signature.
MAX_WEBHOOK_LENGTH = 8000
# This is read as collexport is imported, since a script may then pin its rank to only some of its cores.
GIVEN_CORES = os.sched_getaffinity(0) if sys.platform == "linux" else set()


def split_address(address: str) -> tuple[str, int]:
    """Split `host:port` or `[v6-host]:port`."""
    host, _, port = address.rpartition(":")
    if not host or set(host) & set("/ ") or not port.isdecimal() or int(port) > 65535:
        raise ValueError(address)
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _text(value: object) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= MAX_NAME_LENGTH:
        raise ValueError(value)
    return value


def _address(value: object) -> str:
    return join_address(*split_address(_text(value)))


def _url(value: object) -> str:
    url = urlsplit(_text(value))
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
        raise ValueError(value)
    return url.geturl().rstrip("/")


def _public_url(value: object) -> str:
    """Links are made by appending to it, and anybody who reads the metrics sees it."""
    if not (url := _url(value)).isprintable() or set(url) & set('@?# "<>'):
        raise ValueError(value)
    return url


def _webhook(value: object) -> str:
    text = value.strip() if isinstance(value, str) else ""
    if len(text) > MAX_WEBHOOK_LENGTH or not (text.isascii() and text.isprintable()) or " " in text:
        raise ValueError(value)
    url = urlsplit(text)
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
        raise ValueError(value)
    return text


def _token(value: object) -> str:
    token = _text(value).strip()
    if not (token and token.isascii() and token.isprintable()):
        raise ValueError(value)
    return token


def _folder(value: object) -> str | None:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or "\0" in path:
        raise ValueError(value)
    return os.path.abspath(os.path.expanduser(path)) if path else None


def _number(kind: type, low: float, high: float) -> Callable[[object], float]:
    def parse(value: object) -> float:
        if isinstance(value, bool) or not isinstance(value, (str, int, kind)):
            raise ValueError(value)
        number: float = kind(value)
        if not (low <= number <= high and math.isfinite(number)):
            raise ValueError(value)
        return number

    return parse


def _choice(choices: Mapping[str, object]) -> Callable[[object], object]:
    def parse(value: object) -> object:
        if (word := str(value).lower()) not in choices:
            raise ValueError(value)
        return choices[word]

    return parse


def _accepted(value: object) -> str:
    words = sorted({word.strip() for word in value.split(",")} - {""}) if isinstance(value, str) else [value]
    if not all(word in _ACCEPTABLE for word in words):
        raise ValueError(value)
    return ",".join(map(str, words))


_switch = _choice({"0": False, "false": False, "no": False, "1": True, "true": True, "yes": True})


# A pod's `env` sets the last three from its labels. A JobSet comes before the Jobs that it consists of.
_SCHEDULER_NAMES = ("SLURM_JOB_NAME", "JOBSET_NAME", "KUBEFLOW_JOB_NAME", "KUBERNETES_JOB_NAME")


def _job_name() -> str:
    script = os.path.basename(sys.argv[0]) if sys.argv else ""
    if script == "__main__.py":
        script = os.path.basename(os.path.dirname(sys.argv[0]))
    name = "python" if script[:1] in ("", "-") else script.removesuffix(".py")
    return next(filter(None, map(os.environ.get, _SCHEDULER_NAMES)), name)


def _state_folder() -> str:
    state = os.environ.get("XDG_STATE_HOME", "")
    return os.path.join(state if os.path.isabs(state) else os.path.expanduser("~/.local/state"), "collexport")


def _setting(default: object, parse: Callable[[object], object], allowed: str, secret: bool = False) -> Any:
    factory = default if callable(default) else lambda: default
    metadata = {"parse": parse, "allowed": allowed, "secret": secret}
    return field(default_factory=factory, repr=not secret, metadata=metadata)


_ACCEPTABLE = ("checkpoint", "compiling", "cpu_starved", "data_loading", "gc", "gil_contention", "slowdown")
_CAPTURES = ("auto", "python", "native")
_TIMINGS = ("auto", "device", "host")
_A_NAME = f"a name of 1 to {MAX_NAME_LENGTH} characters"
_A_TOKEN = f"1 to {MAX_NAME_LENGTH} printable ASCII characters"
_A_FOLDER = "a folder's path, or empty for none"


@dataclass(frozen=True)
class Settings:
    listen: str = _setting(DEFAULT_LISTEN, _address, f"host:port, such as {DEFAULT_LISTEN}")
    hub: str | None = _setting(None, _url, "a URL that starts with http:// or https://")
    public_url: str | None = _setting(
        None, _public_url, "a URL that starts with http:// or https://, with no login, query or fragment"
    )
    token: str | None = _setting(None, _token, _A_TOKEN, secret=True)
    read_token: str | None = _setting(None, _token, _A_TOKEN, secret=True)
    job: str = _setting(_job_name, _text, _A_NAME)
    node: str | None = _setting(None, _text, _A_NAME)
    webhook: str | None = _setting(
        None, _webhook, "an ASCII URL that starts with http:// or https://", secret=True
    )
    file_sd_dir: str | None = _setting(None, _folder, _A_FOLDER)
    recording_dir: str | None = _setting(_state_folder, _folder, _A_FOLDER)
    recording_megabytes: float = _setting(32.0, _number(float, 1, 10**6), "a number from 1 to 1000000")
    window_seconds: float = _setting(60.0, _number(float, 1, 86400), "a number from 1 to 86400")
    min_lost_fraction: float = _setting(0.05, _number(float, 0, 1), "a number from 0 to 1")
    accept: str = _setting("", _accepted, f"some of {', '.join(_ACCEPTABLE)}, with commas between them")
    hang_after_seconds: float = _setting(60.0, _number(float, 0.1, 86400), "a number from 0.1 to 86400")
    linger_seconds: float = _setting(120.0, _number(float, 0, 86400), "a number from 0 to 86400")
    queue_size: int = _setting(32768, _number(int, 1, 2**20), f"a whole number from 1 to {2**20}")
    capture: str = _setting("auto", _choice({kind: kind for kind in _CAPTURES}), "auto, python or native")
    cpu_budget: float = _setting(0.1, _number(float, 0.01, 1), "a number from 0.01 to 1")
    timing: str = _setting("auto", _choice({kind: kind for kind in _TIMINGS}), "auto, device or host")
    disabled: bool = _setting(False, _switch, "0 or 1")

    @property
    def node_name(self) -> str:
        return self.node or os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def load(keywords: Mapping[str, object], warn: Callable[[str], None]) -> Settings:
    """Read the settings. A wrong keyword raises; a wrong variable is passed to `warn` and ignored.

    Variables that we do not know are left alone: Kubernetes sets COLLEXPORT_PORT in every pod
    beside a Service of our name.
    """
    rules = {setting.name: setting.metadata for setting in fields(Settings)}
    for name, value in keywords.items():
        if name not in rules:
            raise TypeError(f"{name}={value!r} is not a setting of collexport. Allowed: {', '.join(rules)}.")

    values = {}
    for name, rule in rules.items():
        given = keywords.get(name)
        label = name if given is not None else PREFIX + name.upper()
        value = given if given is not None else os.environ.get(label)
        if value is None or (value == "" and given is None and name != "recording_dir"):
            continue
        try:
            values[name] = rule["parse"](value)
        except ValueError:
            shown = "(secret)" if rule["secret"] else repr(value)
            problem = f"{label}={shown} is not allowed: it must be {rule['allowed']}."
            if given is not None:
                raise ValueError(problem) from None
            warn(f"{problem} The default is used.")
    return Settings(**values)
