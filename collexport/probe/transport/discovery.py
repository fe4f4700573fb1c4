"""Locates a rank's hub, which is given by a setting, started by this rank, or named in the c10d store."""

import os
import secrets
import time
from typing import NamedTuple
from urllib.parse import urlsplit

from collexport.network.host import address_toward, is_loopback, this_host
from collexport.network.interface_selection import best_interface
from collexport.network.launcher_env import is_one_node, user_name
from collexport.probe.transport.hub_launcher import HubProcess
from collexport.probe.transport.store_lookup import StoreLookup
from collexport.protocol.events import JobInfo, Outcome
from collexport.protocol.local import node_key
from collexport.protocol.wire import network_id
from collexport.settings import Settings

# A hub that has died this often will die again.
MAX_STARTS = 3
# Rank 0 gets this long to publish its hub's address before another rank warns.
LOOKUP_SECONDS = 20.0
# A published hub gets this long to answer. Its address may be left over from before a restart.
UNREACHED_SECONDS = 10.0
# A job's own hub accepts connections at once, but answers only when it has loaded.
LOADING_SECONDS = 30.0

# These are the keys in the store.
_HUB = "hub"  # the hub's URL, its token, and rank 0's network and node
_PEER_ADDRESS = "peer_address"  # the address of a rank that cannot use rank 0's loopback


class Address(NamedTuple):
    url: str
    token: str
    is_shared: bool = False
    hosts_agent: bool = False  # the hub's own process is the agent of this node


class NoHub(Exception):
    """No hub could be started or found. The message is the warning for the job's log."""


class HubLocator:
    """Gives the sender the hub's address, and chooses the rank that warns if the address fails."""

    first_reply_seconds = 0.0
    _fallback_rank = 0  # it warns if the store cannot elect a rank
    launch: str | None = None  # the id that the ranks have agreed on for this launch

    def __init__(self, address: Address | None, store: StoreLookup, rank: int) -> None:
        self._address = address
        self._store = store
        self._rank = rank
        self.since = time.monotonic()  # since when all ranks could have connected

    def find(self) -> Address | None:
        return self._address

    def on_success(self, by_all: bool) -> None:
        """The hub has taken a batch. `by_all` is whether all ranks now report to it."""

    def on_failure(self) -> str | None:
        """The hub has not taken a batch. Returns the reason if it is known."""
        return None

    def should_warn(self, ever_reached: bool) -> bool:
        """Rank 0 warns of a hub that has failed. Of the ranks that never reached the hub, one warns."""
        return self._rank == 0

    def advice(self) -> str:
        """Return the remedy for a rank that has never reached the hub."""
        return ""

    def leave(self, outcome: Outcome) -> None:
        """The rank is leaving the job. This is called on the training thread."""

    def close(self) -> None:
        pass

    def is_elected(self, topic: str) -> bool:
        """Return True on just one of the ranks that ask, which then logs the warning on this topic."""
        is_first = self._store.is_first(f"warning/{topic}")
        self._store.close_connections()
        return self._rank == self._fallback_rank if is_first is None else is_first


class SharedHubLocator(HubLocator):
    """Uses a running `collexport serve`. An id from the store tells apart jobs that are otherwise alike."""

    def __init__(self, address: Address, store: StoreLookup, rank: int) -> None:
        super().__init__(address, store, rank)
        self._url = urlsplit(address.url)
        self._has_asked = self._ran_election = False

    def find(self) -> Address | None:
        if not self._has_asked:
            self.launch = self._store.agree("launch", secrets.token_hex(8))
            self._store.close_connections()
            is_overdue = time.monotonic() - self.since > LOOKUP_SECONDS
            self._has_asked = bool(self.launch) or self._store.is_gone or is_overdue
        return self._address if self._has_asked else None

    def should_warn(self, ever_reached: bool) -> bool:
        if ever_reached or self._ran_election:
            return ever_reached and self._rank == 0
        self._ran_election = True
        return self.is_elected("shared")

    def advice(self) -> str:
        port = self._url.port or (443 if self._url.scheme == "https" else 80)
        return f"Check that it runs, and open TCP port {port} on {self._url.hostname} to the job's nodes."


class OwnHubLocator(HubLocator):
    """Starts the job's own hub on rank 0, and publishes its address in the store."""

    first_reply_seconds = LOADING_SECONDS

    def __init__(self, settings: Settings, store: StoreLookup, world_size: int) -> None:
        super().__init__(None, store, 0)
        self._settings = settings
        self._is_one_node = is_one_node(world_size)
        self._process: HubProcess | None = None
        self._starts = 0
        self._unpublished: str | None = None  # a URL that is not in the store yet
        self._may_lack_ranks = False  # the hub is on loopback, and not all ranks have reached it
        self._outcome: Outcome | None = None

    def find(self) -> Address | None:
        if self._address is None and self._starts < MAX_STARTS and self._outcome is None:
            self._starts += 1
            self._start()
        if process := self._process:
            if self._may_lack_ranks and (host := self._host_for_others()):
                self._unpublished, self._may_lack_ranks = process.also_listen(host), False
            value = f"{self._unpublished} {process.token} {network_id()}#{node_key(self._settings.node_name)}"
            if self._unpublished and self._store.publish(_HUB, value):
                self._unpublished = None
            if not self._may_lack_ranks:
                self._store.close_connections()
        return self._address

    def on_success(self, by_all: bool) -> None:
        self._may_lack_ranks &= not by_all
        if process := self._process:
            process.reap_launcher()

    def on_failure(self) -> str | None:
        message = None if self._process is None else self._process.exit_message()
        if message is None:
            return None
        self.close()
        self._address = self._process = None
        return f"its process ended: {message}" if message else "its process ended"

    def leave(self, outcome: Outcome) -> None:
        self._outcome = outcome
        if process := self._process:
            process.send_outcome(outcome)

    def close(self) -> None:
        if process := self._process:
            process.reap_launcher()
            process.close()

    def _start(self) -> None:
        """Listen on the address that leads to the store. On the store's own node, that may be loopback."""
        server = None if self._is_one_node else self._store.server
        host = (server and address_toward(server[0])) or "127.0.0.1"
        try:
            process = self._process = HubProcess(self._settings, host)
        except OSError as error:
            raise NoHub(f"the hub could not be started ({error}). Run one and set COLLEXPORT_HUB.") from error
        if self._outcome:  # The job ended while the hub was being started.
            process.send_outcome(self._outcome)
        self._address, self._unpublished = Address(process.url, process.token, hosts_agent=True), process.url
        self._may_lack_ranks = is_loopback(host) and not self._is_one_node

    def _host_for_others(self) -> str | None:
        peer_address = self._store.read(_PEER_ADDRESS)
        host = peer_address and address_toward(peer_address)
        return host if host and not is_loopback(host) else None


class PeerHubLocator(HubLocator):
    """Reads the address of rank 0's hub from the store. It may be stale, since a store outlives restarts."""

    first_reply_seconds = LOADING_SECONDS
    _fallback_rank = 1

    def __init__(self, store: StoreLookup, rank: int, node_name: str) -> None:
        super().__init__(None, store, rank)
        self._node_key = node_key(node_name)
        self._url = ""  # the latest URL in the store
        self._is_remote = self._has_published = self._ran_election = False

    def find(self) -> Address | None:
        if self._address is None and (value := self._store.read(_HUB)):
            self._url, token, place = value.split(" ")
            network, _, node = place.partition("#")
            self._is_remote = network != network_id()
            if not self._is_out_of_reach():
                self._address = Address(self._url, token, hosts_agent=node == self._node_key)
            elif not self._has_published and (own := self._own_address()):
                self._has_published = self._store.publish(_PEER_ADDRESS, own)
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

    def on_success(self, by_all: bool) -> None:
        self._store.close_connections()

    def on_failure(self) -> str | None:
        self._address = None
        return None

    def should_warn(self, ever_reached: bool) -> bool:
        """Leave the warning to rank 0 if the hub is on this node, since rank 0 knows why it failed."""
        should_explain = (not self._url or self._is_remote) and self._waited_seconds() >= UNREACHED_SECONDS
        if ever_reached or self._ran_election or not should_explain:
            return False
        self._ran_election = True
        return self.is_elected(self._url)

    def advice(self) -> str:
        url = urlsplit(self._url)
        return (
            f"Open TCP port {url.port} on {url.hostname} to the job's nodes. Each run takes another "
            "ephemeral port, as gloo and NCCL do; for a fixed one, run `collexport serve` and set "
            "COLLEXPORT_HUB."
        )

    def _is_out_of_reach(self) -> bool:
        return self._is_remote and is_loopback(urlsplit(self._url).hostname or "")

    def _own_address(self) -> str | None:
        toward = self._store.server and address_toward(self._store.server[0])
        if toward and not is_loopback(toward):
            return toward
        best = (host := this_host()) and best_interface(host)
        return str(best.address.ip) if best and best.address else None

    def _waited_seconds(self) -> float:
        return time.monotonic() - self.since


def job_info(settings: Settings, launch: str, world_size: int) -> JobInfo:
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    return JobInfo(
        name=settings.job,
        launch=launch,
        attempt=int(restarts) if restarts.isdecimal() else 0,
        world_size=world_size,
        window_seconds=settings.window_seconds,
        min_lost_fraction=settings.min_lost_fraction,
        hang_after_seconds=settings.hang_after_seconds,
        accept=settings.accept,
        scheduler_job_id=os.environ.get("SLURM_JOB_ID") or None,
        user=user_name(),
    )


def shared_hub(settings: Settings) -> Address:
    return Address(settings.hub or "", settings.token or "", is_shared=True)


def choose_hub(settings: Settings, store: StoreLookup, rank: int, world_size: int) -> HubLocator:
    if settings.hub:
        return SharedHubLocator(shared_hub(settings), store, rank)
    return (
        OwnHubLocator(settings, store, world_size)
        if rank == 0
        else PeerHubLocator(store, rank, settings.node_name)
    )
