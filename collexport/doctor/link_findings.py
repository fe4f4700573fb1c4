"""Decides which links are slow, and makes the findings about slow and dead links."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from collexport.doctor.pairing import Pair
from collexport.doctor.report import Checkup, Link, rate

# A link between nodes is slow if the typical other one is this many times as fast. Within a node,
# NVLink and PCIe differ by more than that.
SLOW_RATIO = 5
# Links between equal local ranks are alike. One is slow if the typical other one was at its worst this many
# times as fast as it was at its best. So a link at half speed shows, and a busy host does not.
RAIL_RATIO = 1.6
LATENCY_RATIO = 20
MIN_SLOW_LATENCY_SECONDS = 0.002
# Any link is slow below this share of its interface's speed. One stream does not fill a fast interface,
# so that speed is capped at MAX_MEGABITS. UNKNOWN_MEGABITS is assumed where an interface reports none.
MIN_SHARE_OF_SPEED = 0.25
MAX_MEGABITS, UNKNOWN_MEGABITS = 2000, 1000
MAX_FINDINGS = 8

_SLOW_REMEDY = (
    "Look for errors, a lower speed, shaping or other traffic on that link (`ethtool`, `tc qdisc`, `ibstat`)."
)
_DEAD_REMEDY = (
    "Check the cable, the routes, the MTU and the firewall: the nodes must allow TCP on all ephemeral ports."
)


def megabits_of(interface: str) -> int:
    with suppress(OSError, ValueError):
        if (speed := int(Path("/sys/class/net", interface, "speed").read_text())) > 0:
            return speed
    return UNKNOWN_MEGABITS


def find_slow(
    links: Sequence[Link], networks: Sequence[str], megabits: Sequence[int], rails: Mapping[Pair, float]
) -> list[tuple[Link, str]]:
    """Return the slow links, slowest first, each with a reason.

    `networks` and `megabits` are by rank. `rails` has the least speed of each link between equal local ranks.
    """
    measured = [
        (link, link.bytes_per_second, link.latency_seconds or 0) for link in links if link.bytes_per_second
    ]
    inter_node = [row for row in measured if networks[row[0].source] != networks[row[0].destination]]
    speeds, latencies = sorted(row[1] for row in inter_node), sorted(row[2] for row in inter_node)
    least_speeds, slow = sorted(least for least in rails.values() if least < math.inf), []
    for link, speed, latency in sorted(measured, key=lambda row: row[1]):
        nominal = min(megabits[link.source], megabits[link.destination], MAX_MEGABITS) * 1e6 / 8
        is_between_nodes, pair = (
            networks[link.source] != networks[link.destination],
            (link.source, link.destination),
        )
        usual = _median_of_others(speeds, speed) if is_between_nodes else 0
        usual_latency = _median_of_others(latencies, latency) if is_between_nodes else 0
        like = _median_of_others(least_speeds, rails[pair]) if pair in rails else 0
        if SLOW_RATIO * speed < usual:
            slow.append((link, f"other links between nodes carry {rate(usual)}"))
        elif RAIL_RATIO * speed < like:
            slow.append((link, f"like links carry at least {rate(like)}"))
        elif speed < MIN_SHARE_OF_SPEED * nominal:
            slow.append((link, f"a sound one carries at least {rate(MIN_SHARE_OF_SPEED * nominal)}"))
        elif usual_latency and latency > max(MIN_SLOW_LATENCY_SECONDS, LATENCY_RATIO * usual_latency):
            slow.append((link, f"its latency is {latency / usual_latency:.0f} times that of the others"))
    return slow


def _median_of_others(ordered: Sequence[float], own: float) -> float:
    """Return the high median of the sorted values without one that equals `own`, or 0 if it is alone."""
    middle = (len(ordered) - 1) // 2
    return ordered[middle + (middle >= bisect_left(ordered, own))] if len(ordered) > 1 else 0


def add_slow(checkup: Checkup, slow: Sequence[tuple[Link, str]]) -> None:
    for link, _ in slow:
        link.state = "slow"
    for link, reason in slow[:MAX_FINDINGS]:
        carried = rate(link.bytes_per_second or 0)
        summary = f"the link {checkup.link_name(link)} is slow: it carries {carried}, and {reason}"
        checkup.add_finding("slow_transfer", sorted((link.source, link.destination)), summary, _SLOW_REMEDY)


def add_dead(checkup: Checkup, dead: Sequence[Link]) -> None:
    """Add a finding for each pair of nodes, or a single one if one node is cut off from several."""
    checkup.links += dead
    by_nodes = defaultdict(list)
    for link in dead:
        by_nodes[frozenset(checkup.ranks[end].node for end in (link.source, link.destination))].append(link)
    if len(by_nodes) > 1 and (common := frozenset.intersection(*by_nodes)):
        (node,) = common
        ranks = [rank for rank, place in enumerate(checkup.ranks) if place.node == node]
        summary = f"the links between {node} and {len(by_nodes)} other nodes are dead: {dead[0].error}"
        checkup.add_finding("network_config", ranks, summary, _DEAD_REMEDY)
        return
    for links in list(by_nodes.values())[:MAX_FINDINGS]:
        ranks = sorted({end for link in links for end in (link.source, link.destination)})
        summary = f"the link {checkup.link_name(links[0])} is dead: {links[0].error}"
        checkup.add_finding("network_config", ranks, summary, _DEAD_REMEDY)
