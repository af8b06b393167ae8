"""Stored records as text, Markdown tables and a chart."""

import re

from benchmarks.memory import MIB
from benchmarks.workloads import FURTHER, MAIN

from .races import COMPILED, FIRST_ORDER, RACES
from .targets import COST_TARGETS, SPEED_TARGETS, TARGETS, fastest_peer

BEGIN, END = "<!-- results -->", "<!-- end of results -->"
BY_CONTENDER = "families:norms", "private_step", "sketch"
CHART = "images/benchmark-passes.png"


def number(value):
    if value is None:
        return "–"
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def spread(record):
    return "" if record["spread"] is None else f" ±{record['spread'] / 2:.0%}"


def line(record):
    if record["status"] != "ok":
        return f"{record['status']}: {record['detail']}"
    text = f"{record['peak_bytes'] / MIB:8.1f} MiB"
    if "passes" in record:
        text += f"{1e3 * record['seconds']:10.2f} ms{record['passes']:8.2f} passes"
        text += f"{spread(record):6} n={record['samples']:<5}"
    return text + (f" error {record['error']:.0e}" if "error" in record else "")


def bound_of(target):
    return f"{'≥' if target.at_least else '≤'} {target.bound:g}"


def print_verdicts(stored, workloads, quantities):
    for target in TARGETS:
        value, met = target.judge(stored)
        if met is not None and target.workload in workloads and target.quantity in quantities:
            figures = f"{number(value):>6} {bound_of(target):7}{target.title}"
            print(f"{'met' if met else 'MISSED':7}{target.workload:16}{target.quantity:23}{figures}")


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |" for cells in lines)


def records_of(stored, workload, quantity):
    return stored["records"].get(workload, {}).get(quantity, {})


def passes(record):
    if record is None:
        return "–"
    if "passes" not in record:
        return record["status"]
    return number(record["passes"]) + spread(record)


def speed_table(stored, chosen):
    """One row for each race, against the eager and the compiled peers."""
    races, rows = {}, []
    for target in filter(chosen, SPEED_TARGETS):
        races.setdefault((target.workload, target.quantity), []).append(target)
    for (workload, quantity), targets in races.items():
        records = records_of(stored, workload, quantity)
        row = [f"`{quantity.split(':')[-1]}`", workload, passes(records.get("exgrad"))]
        for target, compiled in zip(targets, (False, True), strict=False):
            peer, (value, _) = fastest_peer(records, compiled=compiled), target.judge(stored)
            tried = [records[name] for name in COMPILED if compiled and name in records]
            if not peer and tried and all(record["status"] != "missing" for record in tried):
                row += ["none works", "–"]
            else:
                row += [f"{passes(records[peer])} {peer}" if peer else "–"]
                row += [number(value)]
        rows.append(row)
    header = ["quantity", "workload", "exgrad", "fastest eager peer", "times faster"]
    return table([*header, "fastest compiled peer", "times faster"][: len(rows[0])], rows)


def cost_table(stored):
    rows = {}
    for target in COST_TARGETS:
        if target.title.startswith("plain passes"):  # the tables above have those
            continue
        key = f"`{target.quantity.split(':')[-1]}`", target.title
        rows.setdefault(key, []).append(f"{target.workload} {number(target.judge(stored)[0])}")
    return table(["quantity", "figure", "measured"], [[*key, ", ".join(v)] for key, v in rows.items()])


def contender_table(stored, quantity):
    def cell(record):
        memory = f", {record['peak_bytes'] / MIB:,.{int(record['peak_bytes'] < 10 * MIB)}f}" if record else ""
        return passes(record) + memory

    race, rows = RACES[quantity], []
    for name in ["plain", *race.contenders]:
        records = [records_of(stored, workload, quantity).get(name) for workload in race.workloads]
        rows.append([name, *(cell(r) if r and "passes" in r else passes(r) for r in records)])
    return table([f"`{quantity.split(':')[-1]}`", *race.workloads], rows)


def failure_table(stored):
    failures = {}
    for workload, races in stored["records"].items():
        for records in races.values():
            for name, record in records.items():
                if record["status"] != "ok":
                    failures.setdefault((name, workload), record)
    rows = [[*key, r["status"], f"`{r['detail'].replace('`', '')}`"] for key, r in sorted(failures.items())]
    return table(["contender", "workload", "outcome", "first finding"], rows)


def markdown(stored):
    machine = stored["machine"]
    versions = "".join(f", {name} {version}" for name, version in stored["peers"].items())
    plain = {
        workload: records_of(stored, workload, "norms").get("plain", {}) for workload in [*MAIN, *FURTHER]
    }
    times = ", ".join(f"{name} {number(1e3 * r['seconds'])}" for name, r in plain.items() if "seconds" in r)
    parts = [
        f"{machine['processor']} ({machine['device']}, {machine['threads']} threads), "
        f"torch {machine['torch']}{versions}.\n"
        "Times are in plain passes, ± half the interquartile range.\n"
        f"A plain pass in milliseconds: {times}.",
        f"![Time of exgrad and of the fastest peers, in plain passes]({CHART})",
        "### Main workloads",
        speed_table(stored, lambda target: target.workload in MAIN and target.quantity in FIRST_ORDER),
        "### Further workloads",
        speed_table(stored, lambda target: target.workload in FURTHER),
        "### Model families, a step of DP-SGD, and sketches",
        *(contender_table(stored, quantity) for quantity in BY_CONTENDER),
        "Each cell holds plain passes, then peak MiB.",
        "### Curvature and the lazy einsum",
        speed_table(stored, lambda target: target.quantity not in (*FIRST_ORDER, *BY_CONTENDER)),
        "### Cost, memory and scaling",
        cost_table(stored),
        "### Every contender",
        "Each cell holds plain passes, then peak MiB.",
        *(contender_table(stored, quantity) for quantity in FIRST_ORDER),
        "### Contenders without a figure",
        failure_table(stored),
    ]
    return "\n\n".join(parts)


def draw_chart(stored, path):
    from matplotlib.figure import Figure

    workloads = [*MAIN, *FURTHER]
    styles = {"exgrad": "#0072b2", "fastest eager peer": "#e69f00", "fastest compiled peer": "#999999"}
    figure = Figure(figsize=(12, 5.2), layout="constrained")
    panels = figure.subplots(1, len(FIRST_ORDER), sharex=True, sharey=True)
    for panel, quantity in zip(panels, FIRST_ORDER, strict=True):
        for row, workload in enumerate(workloads):
            records = records_of(stored, workload, quantity)
            names = "exgrad", fastest_peer(records), fastest_peer(records, compiled=True)
            for offset, name, (label, color) in zip((-0.27, 0, 0.27), names, styles.items(), strict=True):
                if value := records.get(name, {}).get("passes"):
                    bars = panel.barh(row + offset, value, 0.27, color=color, label=label)
                    text = number(value) + ("" if name == "exgrad" else f" {name}")
                    panel.bar_label(bars, [text], padding=2, fontsize=7)
        panel.axvline(1, color="0.8", linewidth=0.8, zorder=0)
        panel.set(title=f"{quantity}()", xscale="log", xlim=(0.2, 6000))
        panel.set_xticks([1, 10, 100], ["1", "10", "100"])
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(workloads)), workloads)
    panels[0].set_ylim(len(workloads) - 0.5, -0.5)
    handles = {bars.get_label(): bars for panel in panels for bars in panel.containers}
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=3, frameon=False)
    figure.supxlabel(
        "time in plain passes, forward pass included (log scale; shorter is better)", fontsize=10
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def replace_block(page, markers, content):
    """Replace what stands between the markers, or append it."""
    (begin, end), text = markers, page.read_text(encoding="utf-8") if page.exists() else ""
    if begin not in text:
        text += f"{begin}\n{end}\n"
    block = f"{begin}\n\n{content}\n\n{end}"
    page.write_text(re.sub(f"{begin}.*{end}", lambda _: block, text, flags=re.DOTALL), encoding="utf-8")


def write_page(stored, page):
    """The chart goes into `images/` beside the page."""
    draw_chart(stored, page.parent / CHART)
    replace_block(page, (BEGIN, END), markdown(stored))
