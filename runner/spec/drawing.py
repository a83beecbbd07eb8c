"""A resource spec as rows of text, for a terminal. Pure."""

from collections.abc import Sequence
from itertools import combinations, groupby

from runner.spec.gpu_links import GpuLinks
from runner.spec.measurements import Measurement
from runner.spec.nodes import UNKNOWN_NETWORK, NodeSpec

NODE_HEADINGS = ("NODE", "ADDRESS", "SLOTS", "GPUS", "SSH", "NETWORK", "GPU TO GPU", "SWITCH")
MOST_COLUMNS = 16
_SHADES = "░▒▓█"


def node_rows(nodes: Sequence[NodeSpec]) -> list[list[object]]:
    return [
        [
            node.name + " (chief)" * (node is nodes[0]),
            node.address,
            node.slots or "?",
            _ranges(node.gpus) or None if node.devices_known else "?",
            f"{node.ssh.username}:{node.ssh.port}" if node.ssh else None,
            _network(node),
            _between_gpus(node),
            node.switches[-1] if node.switches else None,
        ]
        for node in nodes
    ]


def matrices(hosts: Sequence[str], results: Sequence[Measurement]) -> list[str]:
    """Bandwidth and latency in figures, or bandwidth in shades where figures would not fit."""
    rates = {(each.sender, each.receiver): each.gbps for each in results}
    trips = {(each.sender, each.receiver): each.latency_ms for each in results}
    if len(hosts) <= MOST_COLUMNS:
        return [
            "Measured TCP bandwidth in Gbit/s, from row to column",
            *_grid(hosts, {pair: _figure(rate) for pair, rate in rates.items()}, 7),
            "",
            "Measured round trip in ms",
            *_grid(hosts, {pair: _figure(trip) for pair, trip in trips.items()}, 7),
        ]
    best = max(filter(None, rates.values()), default=0.0)
    shades = {
        pair: _SHADES[min(int(rate / best * len(_SHADES)), len(_SHADES) - 1)] if rate else "x"
        for pair, rate in rates.items()
    }
    legend = f"{_SHADES} are quarters of {best:.3g} Gbit/s, x failed and . was not measured"
    return [f"Measured TCP bandwidth, from row to column: {legend}", *_grid(hosts, shades, 1)]


def _grid(hosts: Sequence[str], cells: dict[tuple[str, str], str], width: int) -> list[str]:
    labels = [f"{index:>{len(str(len(hosts)))}} {host}" for index, host in enumerate(hosts)]
    margin = max(map(len, labels)) + 1
    top = "".join(str(index)[-width:].rjust(width) for index in range(len(hosts)))
    rows = [
        "".join(("-" if a == b else cells.get((a, b), ".")).rjust(width) for b in hosts)
        for a in hosts
    ]
    return [name.ljust(margin) + row for name, row in zip(["", *labels], [top, *rows], strict=True)]


def _figure(value: float | None) -> str:
    return "x" if value is None else f"{value:.{1 if value >= 10 else 2 if value >= 1 else 3}f}"


def _network(node: NodeSpec) -> str:
    if node.efa:
        return f"{node.efa.gbps:g} (EFA)"
    return "?" if node.network == UNKNOWN_NETWORK else f"{node.network.gbps:g}"


def _between_gpus(node: NodeSpec) -> str | None:
    if not (rates := [node.gpu_links.between(a, b).gbps for a, b in combinations(node.gpus, 2)]):
        return None
    if node.gpu_links == GpuLinks():
        return "?"
    return "-".join(f"{rate:g}" for rate in sorted({min(rates), max(rates)}))


def _ranges(indices: Sequence[int]) -> str:
    runs = [list(run) for _, run in groupby(enumerate(indices), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0][1]}-{run[-1][1]}" if run[1:] else str(run[0][1]) for run in runs)
