"""What `exgrad mislabels` does."""

from pathlib import Path

from exgrad.atomic import discard
from exgrad.checks import require_count
from exgrad.cli.launch import printable
from exgrad.cli.summary import print_summary, say
from exgrad.data import Ranks
from exgrad.errors import ExgradError
from exgrad.mislabel.corrections.apply import apply_command, write_corrected_copy
from exgrad.mislabel.features.duplicates import duplicate_notes
from exgrad.mislabel.files import read_data
from exgrad.mislabel.files.options import ReadOptions
from exgrad.mislabel.files.probabilities import read_probabilities
from exgrad.mislabel.labels import DETECTOR_TASKS, require_task
from exgrad.mislabel.report.results import RESULT_FILES
from exgrad.mislabel.report.writing import make_cards, write_report
from exgrad.mislabel.run import examine
from exgrad.mislabel.tracker import MAX_SEED
from exgrad.mislabel.training.saved_run import embeddings_file

STATE_FILE = "unfinished-run.npz"


def find(
    path: Path,
    options: ReadOptions,
    out: Path,
    ranks: Ranks,
    *,
    seed: int,
    encoder: str | None,
    probabilities: Path | None,
    device: str,
    shown: int,
    quiet: bool,
) -> None:
    require_count(seed, "--seed", least=0, most=MAX_SEED)
    require_count(shown, "--max-suspects")
    require_task(options.task, DETECTOR_TASKS)
    if out.exists() and not out.is_dir():
        raise ExgradError(f"--out names a file, {out}, but the results need a folder. Choose another name.")
    for source in filter(None, (path, probabilities)):
        if any((out / name).resolve() == source.resolve() for name in (*RESULT_FILES, STATE_FILE)):
            raise ExgradError(f"The results would overwrite {source}. Choose another folder with --out.")
    data = read_data(path, options)
    findings = examine(
        data.examples,
        data.labels,
        seed=seed,
        probabilities=probabilities and read_probabilities(probabilities, options, data.rows, data.size),
        explained=shown,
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
    findings.splits, findings.lines = data.splits, data.lines
    findings.notes += data.notes + duplicate_notes(findings)
    findings.fingerprints = data.fingerprints
    findings.number_style = data.number_style._asdict() if data.number_style else None
    findings.apply_command = apply_command(path, options, out, data.paths)
    write_report(out, findings, make_cards(findings, data.examples, shown), shown)
    for leftover in (out / STATE_FILE, embeddings_file(out / STATE_FILE)):
        discard(leftover)
    if not quiet:
        print_summary(findings, data.examples, out)


def apply(path: Path, options: ReadOptions, decisions: Path, out: Path, *, quiet: bool) -> None:
    lines = write_corrected_copy(path, options, decisions, out)
    if not quiet:
        for line in lines:
            say(line)
