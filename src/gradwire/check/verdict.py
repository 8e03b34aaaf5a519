"""Judges a check's results. A problem fails the check, and a note does not. Pure."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gradwire.bench.case import format_rate
from gradwire.check.results import Interface, LinkSpeed, Rank, Results

#: A link is slow under this share of what it is compared with.
_SLOW_SHARE = 0.5
# Above this rate, one TCP stream measures the processor more than the link.
_FASTEST_TRUSTED = 10e9
_GIGABIT = 1e9
#: Weights differ if a tensor is further from DDP's than this share of how far training moved it.
MOST_ERROR = 1e-3
_SLOWER = 0.95
_MOST_NAMED = 4


class CheckFinding(NamedTuple):
    code: str
    is_problem: bool
    cause: str
    fix: str


def judge(results: Results) -> list[CheckFinding]:
    """Problems first."""
    rules = (_failure, _weights, _interface, _links, _congestion, _nccl, _differences, _speed)
    return sorted((f for rule in rules for f in rule(results)), key=lambda f: not f.is_problem)


def slow_links(links: Sequence[LinkSpeed]) -> list[LinkSpeed]:
    """Those in use that are much slower than the fastest."""
    rates = {link: link.rate for link in links if link.in_use and link.rate is not None}
    return [link for link, rate in rates.items() if _is_slow(rate, max(rates.values()))]


def interface_in_use(rank: Rank) -> Interface | None:
    return next((each for each in rank.interfaces if each.name == rank.interface), None)


def _is_slow(rate: float, other: float) -> bool:
    return rate < _SLOW_SHARE * min(other, _FASTEST_TRUSTED)


def _failure(results: Results) -> Iterator[CheckFinding]:
    if results.failure is not None:
        cause, _, fix = results.failure.partition("\n")
        yield CheckFinding("stopped", True, cause, fix)


def _weights(results: Results) -> Iterator[CheckFinding]:
    if (weights := results.weights) is None:
        return
    fix = "Do not train with gradwire here. Report this output, with --json, to its maintainers."
    if not weights.same_on_all_ranks:
        fix = (
            f"Hosts with different processors or GPUs can round an update differently. Else: {fix}"
        )
        yield CheckFinding("weights", True, "The ranks ended with different weights.", fix)
    elif weights.error > MOST_ERROR:
        cause = f"gradwire's weights differ from DDP's by up to {weights.largest_difference:.2g}."
        yield CheckFinding("weights", True, cause, fix)


def _interface(results: Results) -> Iterator[CheckFinding]:
    """Compares the same pairs of hosts on each subnet."""
    used = {(link.source, link.target): link for link in results.links if link.in_use}
    better: dict[int, LinkSpeed] = {}
    for link in sorted(results.links, key=lambda link: link.rate or 0):
        own = used[link.source, link.target]
        if link.rate and own.rate and _is_slow(own.rate, link.rate):
            better[link.source] = link
    if better:
        best = max(better.values(), key=lambda link: link.rate or 0)
        own = used[best.source, best.target]
        assert own.rate and best.rate
        cause = (
            f"Gloo uses {own.interface} on {results.ranks[own.source].host_label}, at "
            f"{format_rate(own.rate)}, but {best.interface} there reaches {format_rate(best.rate)}."
        )
        names = {link.interface for link in better.values()}
        value = best.interface if len(names) == 1 else "the interface on that subnet"
        fix = f"Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to {value} on each host."
        yield CheckFinding("wrong_interface", True, cause, fix)


def _links(results: Results) -> Iterator[CheckFinding]:
    def name(link: LinkSpeed) -> str:
        source, target = results.ranks[link.source], results.ranks[link.target]
        return f"from {source.host_label} to {target.host_label}"

    if broken := [link for link in results.links if link.in_use and link.error]:
        listed = "; ".join(f"{name(link)}: {link.error}" for link in broken[:_MOST_NAMED])
        fix = "Allow TCP between the hosts on all ports, and give all cards and switches one MTU."
        yield CheckFinding("broken_link", True, f"Plain TCP failed {listed}.", fix)
    if len(results.hosts) < 2 or not results.rates:
        return
    fix = "Every step waits for the slowest link. Check its cable, its port and `ethtool`'s speed."
    fastest = format_rate(max(results.rates))
    if slow := slow_links(results.links):
        common = set.intersection(*({link.source, link.target} for link in slow))
        slowest = format_rate(min(results.rates))
        if len(common) == 1:
            host = results.ranks[common.pop()]
            cause = f"The link of {host.host_label}, on {host.interface}, is slow"
        else:
            cause = f"The link is slow {', and '.join(map(name, slow[:_MOST_NAMED]))}"
        yield CheckFinding(
            "slow_link", True, f"{cause}: {slowest}, where others reach {fastest}.", fix
        )
    elif _is_slow(max(results.rates), _GIGABIT):
        cause = f"All links are slow for Ethernet: the fastest reaches {fastest}."
        yield CheckFinding("slow_network", False, cause, fix)


def _congestion(results: Results) -> Iterator[CheckFinding]:
    using = [rank for rank in results.hosts if (rank.congestion_control or "").startswith("bbr")]
    if using and len(results.hosts) > 1:
        cause = f"TCP uses BBR on {_listed(using)}. That can take away gradwire's gain over DDP."
        fix = "Compare with `sysctl -w net.ipv4.tcp_congestion_control=cubic`, as root on each."
        yield CheckFinding("bbr", False, cause, fix)


def _nccl(results: Results) -> Iterator[CheckFinding]:
    timed, rates = results.all_reduce, results.rates
    if timed is None or timed.backend != "NCCL" or len(results.hosts) < 2 or not rates:
        return
    # A ring over all ranks crosses a host's link up to twice as often as the fewest bytes need.
    if _is_slow(2 * timed.rate, min(rates)):
        cause = (
            f"NCCL reaches {format_rate(timed.rate)}, where plain TCP on Gloo's interface reaches "
            f"{format_rate(statistics.median(rates))}."
        )
        fix = "Set NCCL_SOCKET_IFNAME to that interface. NCCL_DEBUG=INFO shows which it uses."
        yield CheckFinding("slow_nccl", True, cause, fix)


def _differences(results: Results) -> Iterator[CheckFinding]:
    ranks = results.ranks

    def differ(
        what: str, value: Callable[[Rank], object], fix: str, bad: bool
    ) -> list[CheckFinding]:
        groups: dict[object, list[Rank]] = {}
        for rank in (rank for rank in ranks if value(rank) is not None):
            groups.setdefault(value(rank), []).append(rank)
        listed = "; ".join(f"{each} on {_listed(group)}" for each, group in groups.items())
        return [CheckFinding("difference", bad, f"{what} differs: {listed}.", fix)] * (
            len(groups) > 1
        )

    def version(name: str) -> Callable[[Rank], object]:
        return lambda rank: rank.versions.get(name)

    def card(read: Callable[[Interface], object]) -> Callable[[Rank], object]:
        return lambda rank: (found := interface_in_use(rank)) and read(found)

    for name in ("gradwire", "torch", "NCCL", "CUDA", "python"):
        fix = "Install the same one on every host."
        yield from differ(
            f"The version of {name}", version(name), fix, name not in ("CUDA", "python")
        )
    fix = "Give every rank a GPU, or none. `nvidia-smi` shows whether a host's driver works."
    yield from differ("The kind of device", lambda rank: rank.device, fix, True)
    fix = "Every step waits for the slowest rank."
    yield from differ("The device", lambda rank: rank.device_name, fix, False)
    speed = card(lambda found: found.rate and format_rate(found.rate))
    yield from differ("The network card's speed", speed, fix, False)
    fix = "Large packets can be lost. Give all cards and switches one MTU."
    yield from differ("The MTU", card(lambda found: found.mtu), fix, False)
    gpus = [rank.gpu_id for rank in ranks]
    if sharing := [rank for rank in ranks if rank.gpu_id and gpus.count(rank.gpu_id) > 1]:
        cause = f"Some ranks share a GPU, so gradients travel by Gloo: {_listed(sharing)}."
        yield CheckFinding("shared_gpu", False, cause, "Start one rank for each GPU.")


def _speed(results: Results) -> Iterator[CheckFinding]:
    if (speed := results.speed) is not None and speed.high < _SLOWER:
        cause = f"gradwire ran at {speed.ratio:.2f} times DDP's speed on this small model."
        fix = "It gains where the network holds training back. `gradwire bench` has larger models."
        yield CheckFinding("slower", False, cause, fix)


def _listed(ranks: Sequence[Rank]) -> str:
    more = f" and {len(ranks) - _MOST_NAMED} more" if len(ranks) > _MOST_NAMED else ""
    return ", ".join(rank.host_label for rank in ranks[:_MOST_NAMED]) + more
