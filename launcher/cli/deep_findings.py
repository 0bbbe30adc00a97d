"""Formats what `launch check --deep` has measured, as a table and as data for JSON. findings.py uses it.

The deep check times matrix products on each device, and all-reduces between pairs of hosts. A pair of a host with
itself stands for the links between that host's GPUs. Each measurement is a `Trial`.
"""

from __future__ import annotations

from statistics import median_high

from ..console.tables import table
from ..diagnosis.fitness import Measurements
from ..node.wire.trials import Trial
from ..text.words import show_flops, show_speed


def as_data(measured: Measurements) -> dict[str, object]:
    devices = [
        {"host": host, "model": each.used or None, "flops": round(each.rate) or None, "error": each.error or None}
        for host, trials in measured.devices.items()
        for each in trials
    ]
    links = [
        {
            "hosts": pair,
            "bytes_per_second": round(each.rate) or None,
            "over": _transport(each),
            "error": each.error or None,
        }
        for pair, each in measured.links.items()
    ]
    return {"devices": devices, "links": links}


def as_table(measured: Measurements) -> str:
    """Return a row for each host, with its slowest device, and its median and worst link to other hosts."""
    heading = ("host", "devices", "matrix products", "all-reduce within", "between hosts", "worst link", "over")
    rows: list[tuple[str, ...]] = [heading]
    for host, links in measured.between_hosts().items():
        devices, within = measured.devices.get(host, []), measured.links.get((host, host))
        slowest = min(devices, key=lambda each: each.rate, default=None)
        worst = min(links, key=lambda other: links[other].rate, default=None)
        rates = [each.rate for each in links.values() if each.rate]
        cells = (
            slowest and (f"{len(devices)} x {slowest.used or 'GPU'}" if slowest.on_a_gpu else "CPU"),
            slowest and ("FAILED" if slowest.error else show_flops(slowest.rate)),
            within and _speed(within),
            show_speed(median_high(rates)) if rates else None,
            worst and f"{_speed(links[worst])} to {worst}",
            ", ".join(sorted({over for each in links.values() if (over := _transport(each))})),
        )
        rows.append((host, *(cell or "-" for cell in cells)))
    return table(rows)


def _speed(trial: Trial) -> str:
    return "BROKEN" if trial.error else show_speed(trial.rate)


def _transport(trial: Trial) -> str | None:
    """Name what carried an all-reduce: gloo, or NCCL and its network. Return None for one that failed."""
    return None if trial.error else f"NCCL {trial.used}".strip() if trial.on_a_gpu else "gloo"
