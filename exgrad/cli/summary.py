"""What `exgrad mislabels` prints."""

from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from exgrad.cli.launch import printable
from exgrad.mislabel.features.examples import Examples
from exgrad.mislabel.findings import Findings

_TOP = 10
_CELL_WIDTH = 40


def say(lines: list[str]) -> None:
    console = Console()
    for line in lines:
        console.print(_text(line, console), soft_wrap=True)


def print_summary(findings: Findings, examples: Examples, out: Path) -> None:
    classes = f" in {len(findings.classes):,} classes" if findings.classes else ""
    r2 = findings.held_out_r2
    fit = f"accuracy {findings.held_out_accuracy:.1%}" if r2 is None else f"R² {r2:.2f}"
    rate = "unknown" if findings.noise_rate is None else f"at least {findings.noise_rate:.1%}"
    say([f"{len(findings.rows):,} labelled rows{classes}", f"Model: {findings.model}; held-out {fit}"])
    Console().print(Text(f"Estimated wrong labels: {rate}; flagged: {findings.flagged.sum():,}", "bold"))
    say(["That is a lower bound, as consistent errors look right. The report's audit measures the rate."])
    _print_suspects(findings, examples)
    say([*(f"Note: {note}" for note in findings.notes), f"Report: {out / 'report.html'}"])


def _print_suspects(findings: Findings, examples: Examples) -> None:
    ranking, shown = findings.ranking, findings.paths or examples.texts
    top = ranking[findings.flagged[ranking]][:_TOP]
    columns = {
        "row": [str(findings.rows[example]) for example in top],
        "split": findings.splits and [findings.splits[example] for example in top],
        "label": [findings.label_text(example) for example in top],
        "suggested": [findings.suggested_text(example) for example in top],
        "score": [f"{findings.scores[example]:.2f}" for example in top],
        "example": shown and [shown[example] for example in top],
    }
    filled = {name: cells for name, cells in columns.items() if cells}
    if filled:
        console, table = Console(), Table(*filled, box=None, padding=(0, 2, 0, 0))
        for cells in zip(*filled.values(), strict=True):
            table.add_row(*(_text(cell[:_CELL_WIDTH], console) for cell in cells))
        console.print("", table, "")


def _text(line: str, console: Console) -> Text:
    return Text(printable(line).encode(console.encoding, "replace").decode(console.encoding))
