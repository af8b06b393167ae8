"""What `exgrad mislabels` does."""

from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from exgrad.cli.corrections import write_corrected_copy
from exgrad.cli.launch import printable
from exgrad.cli.readers import read_data
from exgrad.cli.readers.options import ReadOptions
from exgrad.data import Ranks
from exgrad.errors import ExgradError
from exgrad.mislabel.audit import audit
from exgrad.mislabel.cards import Card
from exgrad.mislabel.findings import Findings
from exgrad.mislabel.report import shown_examples, write_report
from exgrad.mislabel.results import RESULT_FILES
from exgrad.mislabel.saved_run import embeddings_file
from exgrad.mislabel.tracker import require_count

STATE_FILE = "unfinished-run.npz"
_TOP = 10


def find(
    path: Path,
    options: ReadOptions,
    out: Path,
    ranks: Ranks,
    *,
    seed: int,
    encoder: str | None,
    device: str,
    shown: int,
    quiet: bool,
) -> None:
    require_count("--seed", seed, least=0)
    require_count("--max-suspects", shown)
    if out.exists() and not out.is_dir():
        raise ExgradError(f"--out names a file, {out}, but the results need a folder. Choose another name.")
    if any((out / name).resolve() == path.resolve() for name in (*RESULT_FILES, STATE_FILE)):
        raise ExgradError(f"The results would overwrite {path}. Choose another folder with --out.")
    data = read_data(path, options)
    findings = audit(
        data.examples,
        data.labels,
        seed=seed,
        encoder=encoder,
        device=device,
        state_file=out / STATE_FILE,
        progress=not quiet,
        group=ranks.group,
    )
    if ranks.rank > 0:
        return
    findings.source = printable(path.resolve().name)
    findings.rows, findings.unlabelled_rows, findings.paths = data.rows, data.unlabelled_rows, data.paths
    findings.notes += data.notes
    cards = {example: data.examples.card(example) for example in shown_examples(findings, shown)}
    write_report(out, findings, cards, shown)
    for leftover in (out / STATE_FILE, embeddings_file(out / STATE_FILE)):
        leftover.unlink(missing_ok=True)
    if not quiet:
        _print_summary(findings, cards, out)


def apply(path: Path, options: ReadOptions, decisions: Path, out: Path, *, quiet: bool) -> None:
    copy, changed = write_corrected_copy(path, options, decisions, out)
    if not quiet:
        _say(Console(), f"Changed {changed:,} label{'' if changed == 1 else 's'}, and wrote {copy}")


def _say(console: Console, line: str, style: str = "") -> None:
    line = printable(line).encode(console.encoding, "replace").decode(console.encoding)
    console.print(Text(line, style), soft_wrap=True)


def _print_summary(findings: Findings, cards: dict[int, Card], out: Path) -> None:
    console, names = Console(), findings.classes
    _say(console, f"{len(findings.rows):,} labelled rows in {len(names):,} classes")
    _say(console, f"Model: {findings.model}; held-out accuracy {findings.held_out_accuracy:.1%}")
    _say(
        console,
        f"Estimated wrong labels: {findings.noise_rate:.1%}; flagged: {findings.flagged.sum():,}",
        "bold",
    )

    def cell(text: str) -> Text:
        return Text(printable(text)[:28].encode(console.encoding, "replace").decode(console.encoding))

    top = [example for example in findings.ranking if findings.flagged[example] and example in cards][:_TOP]
    with_text = any(cards[example].text for example in top)
    table = Table(
        "row", "label", "suggested", "score", *["example"] * with_text, box=None, padding=(0, 2, 0, 0)
    )
    for example in top:
        cells = [
            str(findings.rows[example]),
            names[findings.labels[example]],
            names[findings.suggested[example]],
        ]
        cells += [f"{findings.scores[example]:.2f}", *[cards[example].text] * with_text]
        table.add_row(*map(cell, cells))
    if top:
        console.print("", table, "")
    for note in findings.notes:
        _say(console, f"Note: {note}")
    _say(console, f"Report: {out / 'report.html'}")
