"""The benchmark's main rows on the device, beside torch.func and any other peer that is installed."""

import time
from dataclasses import replace

from benchmarks import workloads
from benchmarks.peers import render
from benchmarks.peers.measure import measure
from benchmarks.peers.races import COMPILED, FIRST_ORDER, RACES
from tests.device_check.zoo import without_tf32


def compare(quantity, work):
    """Each contender's record. They are timed under torch's defaults, but TF32 would make even right ones disagree."""
    race = RACES[quantity]
    eager = {name: contender for name, contender in race.contenders.items() if name not in COMPILED}
    with without_tf32():
        ((_, audited),) = measure(work, {quantity: replace(race, contenders=eager)}, budget=0)
    right = {name: eager[name] for name in eager if audited.get(name, {}).get("status") == "ok"}
    ((_, timed),) = measure(
        work, {quantity: replace(race, contenders=right)}, budget=0.3, rounds=3, check=False
    )
    return audited | timed


def report(device, deadline, is_simulated):
    """A part of the report, and how often exgrad was wrong."""
    rows = []
    for quantity in FIRST_ORDER:
        for name in ["tiny-mlp"] if is_simulated else workloads.MAIN:
            if time.monotonic() > deadline:
                rows.append([quantity, name, "out of time", ""])
                continue
            records = compare(quantity, workloads.build(name, device))
            found = {
                key: render.passes(record) for key, record in records.items() if record["status"] != "missing"
            }
            del found["plain"]
            rows.append([quantity, name, found.pop("exgrad"), ", ".join(map(" ".join, found.items()))])
    failures = sum(row[2] in ("raises", "disagrees") for row in rows)
    if is_simulated:
        return [
            f"The timing code ran, with {failures} failures, but a simulation says nothing about speed."
        ], failures
    table = render.table(["quantity", "workload", "exgrad", "peers"], rows)
    return ["In plain forward and backward passes.\n", table], failures
