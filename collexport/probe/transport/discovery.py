"""Where a rank's hub is: given by a setting, started by this rank, or named in the store."""

import secrets
import time
from typing import NamedTuple
from urllib.parse import urlsplit

from collexport.network.host import address_toward, is_loopback, this_host
from collexport.network.interface_selection import best_interface
from collexport.network.launcher import is_one_node
from collexport.probe.transport.hub_launcher import HubProcess
from collexport.probe.transport.store_lookup import StoreLookup
from collexport.protocol.events import Outcome
from collexport.protocol.wire import network_id
from collexport.settings import Settings

# A hub that dies this often will die again.
MAX_STARTS = 3
# How long rank 0 gets to name its hub before we say that it has not.
LOOKUP_SECONDS = 20.0
# How long a hub that has been named gets to answer. The name may be left from before a restart.
UNREACHED_SECONDS = 10.0
# A job's own hub accepts connections at once, but answers only when it has loaded.
LOADING_SECONDS = 30.0

# Topics in the store.
_HUB = "hub"  # its URL, its token, and rank 0's network
_ELSEWHERE = "elsewhere"  # the address of a rank that cannot use rank 0's loopback


class Address(NamedTuple):
    url: str
    token: str


class NoHub(Exception):
    """Carries the warning for the job's log."""


class GivenHub:
    """One at a known address."""

    first_reply_seconds = 0.0
    _fallback_rank = 0  # it warns if the store cannot elect a rank
    launch: str | None = None  # what the ranks have agreed to call their launch

    def __init__(self, address: Address | None, store: StoreLookup, rank: int) -> None:
        self._address = address
        self._store = store
        self._rank = rank
        self.since = time.monotonic()  # when all ranks could have come

    def find(self) -> Address | None:
        return self._address

    def reached(self, by_all: bool) -> None:
        """The address has worked."""

    def doubt(self) -> str | None:
        """The address has failed. Returns the reason if it is known."""
        return None

    def should_warn(self, ever_reached: bool) -> bool:
        """Whether this rank speaks up: rank 0 for a hub that has failed, else one of those that lack it."""
        return self._rank == 0

    def advice(self) -> str:
        """For a rank that has never got through."""
        return ""

    def leave(self, farewell: Outcome) -> None:
        """Called on the training thread."""

    def close(self) -> None:
        pass

    def is_elected(self, topic: str) -> bool:
        """Return True on just one of the ranks that ask, which then logs the warning on this topic."""
        is_first = self._store.is_first(f"warning/{topic}")
        self._store.hang_up()
        return self._rank == self._fallback_rank if is_first is None else is_first


class SharedHub(GivenHub):
    """A running `collexport serve`. Two jobs there may have all else in common, but never their store."""

    def __init__(self, address: Address, store: StoreLookup, rank: int) -> None:
        super().__init__(address, store, rank)
        self._url = urlsplit(address.url)
        self._has_asked = self._has_stood = False

    def find(self) -> Address | None:
        if not self._has_asked:
            self.launch = self._store.agree("launch", secrets.token_hex(8))
            self._store.hang_up()
            is_overdue = time.monotonic() - self.since > LOOKUP_SECONDS
            self._has_asked = bool(self.launch) or self._store.is_gone or is_overdue
        return self._address if self._has_asked else None

    def should_warn(self, ever_reached: bool) -> bool:
        if ever_reached or self._has_stood:
            return ever_reached and self._rank == 0
        self._has_stood = True
        return self.is_elected("shared")

    def advice(self) -> str:
        port = self._url.port or (443 if self._url.scheme == "https" else 80)
        return f"Check that it runs, and open TCP port {port} on {self._url.hostname} to the job's nodes."


class OwnHub(GivenHub):
    """Rank 0's way: start a hub, and put its address in the store."""

    first_reply_seconds = LOADING_SECONDS

    def __init__(self, settings: Settings, store: StoreLookup, world_size: int) -> None:
        super().__init__(None, store, 0)
        self._settings = settings
        self._is_one_node = is_one_node(world_size)
        self._process: HubProcess | None = None
        self._starts = 0
        self._unpublished: str | None = None  # a URL
        self._may_lack_ranks = False  # it is on loopback, and not all have come
        self._farewell: Outcome | None = None

    def find(self) -> Address | None:
        if self._address is None and self._starts < MAX_STARTS and self._farewell is None:
            self._starts += 1
            self._start()
        if process := self._process:
            if self._may_lack_ranks and (host := self._host_for_others()):
                self._unpublished, self._may_lack_ranks = process.also_listen(host), False
            if self._unpublished and self._store.publish(
                _HUB, f"{self._unpublished} {process.token} {network_id()}"
            ):
                self._unpublished = None
            if not self._may_lack_ranks:
                self._store.hang_up()
        return self._address

    def reached(self, by_all: bool) -> None:
        self._may_lack_ranks &= not by_all
        if process := self._process:
            process.reap_launcher()

    def doubt(self) -> str | None:
        words = None if self._process is None else self._process.last_words()
        if words is None:
            return None
        self.close()
        self._address = self._process = None
        return f"its process ended: {words}" if words else "its process ended"

    def leave(self, farewell: Outcome) -> None:
        self._farewell = farewell
        if process := self._process:
            process.say_farewell(farewell)

    def close(self) -> None:
        if process := self._process:
            process.reap_launcher()
            process.close()

    def _start(self) -> None:
        """On this node's address on the way to the store, which on the store's own node may be loopback."""
        server = None if self._is_one_node else self._store.server
        host = (server and address_toward(server[0])) or "127.0.0.1"
        try:
            process = self._process = HubProcess(self._settings, host)
        except OSError as error:
            raise NoHub(f"the hub could not be started ({error}). Run one and set COLLEXPORT_HUB.") from error
        if self._farewell:  # the job ended while the hub was being started
            process.say_farewell(self._farewell)
        self._address, self._unpublished = Address(process.url, process.token), process.url
        self._may_lack_ranks = is_loopback(host) and not self._is_one_node

    def _host_for_others(self) -> str | None:
        caller = self._store.read(_ELSEWHERE)
        host = caller and address_toward(caller)
        return host if host and not is_loopback(host) else None


class PeersHub(GivenHub):
    """The other ranks' way. The key is only a hint, since a store outlives restarts."""

    first_reply_seconds = LOADING_SECONDS
    _fallback_rank = 1

    def __init__(self, store: StoreLookup, rank: int) -> None:
        super().__init__(None, store, rank)
        self._url = ""  # the latest that was named
        self._is_far = self._has_called = self._has_stood = False

    def find(self) -> Address | None:
        if self._address is None and (value := self._store.read(_HUB)):
            self._url, token, network = value.split(" ")
            self._is_far = network != network_id()
            if not self._is_out_of_reach():
                self._address = Address(self._url, token)
            elif not self._has_called and (own := self._own_address()):
                self._has_called = self._store.publish(_ELSEWHERE, own)
        if self._address is None and self._waited_seconds() > LOOKUP_SECONDS:
            if not self._url:
                raise NoHub(
                    "rank 0 has named no hub in the job's store. Call collexport.enable() on every rank, "
                    "or run `collexport serve` and set COLLEXPORT_HUB to its URL."
                )
            if self._is_out_of_reach():
                raise NoHub(
                    "the job's hub listens only on rank 0's loopback, since rank 0 has no route to this "
                    "node. Run `collexport serve` where all nodes reach it, and set COLLEXPORT_HUB."
                )
        return self._address

    def reached(self, by_all: bool) -> None:
        self._store.hang_up()

    def doubt(self) -> str | None:
        self._address = None
        return None

    def should_warn(self, ever_reached: bool) -> bool:
        """Of a hub on its own node, rank 0 knows more."""
        is_ours_to_say = not self._url or self._is_far
        if (
            ever_reached
            or self._has_stood
            or not is_ours_to_say
            or self._waited_seconds() < UNREACHED_SECONDS
        ):
            return False
        self._has_stood = True
        return self.is_elected(self._url)

    def advice(self) -> str:
        url = urlsplit(self._url)
        return (
            f"Open TCP port {url.port} on {url.hostname} to the job's nodes. Each run takes another "
            "ephemeral port, as gloo and NCCL do; for a fixed one, run `collexport serve` and set "
            "COLLEXPORT_HUB."
        )

    def _is_out_of_reach(self) -> bool:
        return self._is_far and is_loopback(urlsplit(self._url).hostname or "")

    def _own_address(self) -> str | None:
        toward = self._store.server and address_toward(self._store.server[0])
        if toward and not is_loopback(toward):
            return toward
        best = (host := this_host()) and best_interface(host)
        return str(best.address.ip) if best and best.address else None

    def _waited_seconds(self) -> float:
        return time.monotonic() - self.since


def choose_hub(settings: Settings, store: StoreLookup, rank: int, world_size: int) -> GivenHub:
    if settings.hub:
        return SharedHub(Address(settings.hub, settings.token or ""), store, rank)
    return OwnHub(settings, store, world_size) if rank == 0 else PeersHub(store, rank)
