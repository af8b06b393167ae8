"""`exgrad mislabels`."""

from pathlib import Path
from typing import Any

import typer

from exgrad.atomic import discard
from exgrad.checks import require_count
from exgrad.cli.launch import printable, reporting_errors, torchrun_group
from exgrad.errors import ExgradError

STATE_FILE = "unfinished-run.npz"
_DATA = (
    "A CSV, TSV, JSON, JSON Lines or ARFF file (also gzipped), Parquet, xlsx, an .npz with X and y, or a folder "
    "with one subfolder of images per class. A table may hold images or their paths. Exports of Label Studio, "
    "doccano, Prodigy, fastText and Hugging Face are read as they are."
)
_NO_HEADER = "The first row is data. Columns are 1, 2, ...; the label is the last."


def option(metavar: str, description: str, default: Any = None) -> Any:
    return typer.Option(default, help=description, metavar=metavar)


def mislabels(
    data: Path = typer.Argument(metavar="DATA", help=_DATA),
    label: str | None = option(
        "COLUMN", "The labels' column, or one per annotator: A,B,C.  [default: label]"
    ),
    annotator: str | None = option("COLUMN", "Each row is a vote, by the annotator in this column."),
    item: str | None = option("COLUMN", "What each vote is on.  [default: rows with equal inputs]"),
    task: str = option("NAME", "classification, regression or multilabel.", "classification"),
    out: Path = option("DIR", "Folder for the results.", "exgrad-mislabels"),
    seed: int = option("N", "The same seed gives the same result.", 0),
    ignore: list[str] = option("COLUMN", "A column to leave out. Repeat it, or separate names by commas."),
    encoder: str | None = option("NAME", "A Hugging Face or timm/ model to embed the text or images with."),
    probabilities: Path | None = option("FILE", "Your own held-out predictions, as .npy or a table."),
    apply: Path | None = option("FILE", "Write a copy of DATA, corrected by the report's decisions.csv."),
    max_suspects: int = option("N", "The most rows that the report shows.", 500),
    no_header: bool = typer.Option(False, "--no-header", help=_NO_HEADER),
    sheet: str | None = option("NAME", "The sheet of a workbook."),
    delimiter: str | None = option("CHAR", "What separates the columns, such as ';' or 'tab'."),
    decimal: str | None = option("CHAR", "The decimal mark: '.' or ','."),
    encoding: str | None = option("NAME", "The encoding of a text file."),
    device: str = option("NAME", "Where to train, such as cuda.", "cpu"),
    quiet: bool = typer.Option(False, "--quiet", help="Show neither progress nor summary."),
) -> None:
    """Rank the labels of a data set by how likely they are to be wrong.

    Writes report.html, summary.json and scores.csv. A run that was killed continues when started again.
    """
    from exgrad.cli.summary import print_summary, say
    from exgrad.mislabel.corrections.apply import apply_command, write_corrected_copy
    from exgrad.mislabel.files import LabelledData
    from exgrad.mislabel.files.data_file import ReadOptions
    from exgrad.mislabel.files.probabilities import read_probabilities
    from exgrad.mislabel.report.results import RESULT_FILES
    from exgrad.mislabel.report.writing import make_cards, write_report
    from exgrad.mislabel.run import examine
    from exgrad.mislabel.tracker import MAX_SEED
    from exgrad.mislabel.training.saved_run import embeddings_file

    options = ReadOptions(
        label, annotator, item, task, ignore or (), not no_header, sheet, delimiter, decimal, encoding
    )
    with torchrun_group(device) as ranks, reporting_errors(ranks):
        if apply:
            if ranks.rank == 0:
                lines = write_corrected_copy(data, options, apply, out)
                say([] if quiet else lines)
            return
        require_count(seed, "--seed", least=0, most=MAX_SEED)
        require_count(max_suspects, "--max-suspects")
        if out.exists() and not out.is_dir():
            raise ExgradError(
                f"--out names a file, {out}, but the results need a folder. Choose another name."
            )
        for source in filter(None, (data, probabilities)):
            if any((out / name).resolve() == source.resolve() for name in (*RESULT_FILES, STATE_FILE)):
                raise ExgradError(f"The results would overwrite {source}. Choose another folder with --out.")
        read = LabelledData(data, options)
        findings = examine(
            read.examples,
            read.labels,
            seed=seed,
            probabilities=probabilities and read_probabilities(probabilities, options, read.rows, read.size),
            explained=max_suspects,
            encoder=encoder,
            device=device,
            state_file=out / STATE_FILE,
            progress=not quiet,
            group=ranks.group,
        )
        if ranks.rank == 0:
            read.describe(findings)
            findings.source = printable(data.resolve().name)
            findings.apply_command = apply_command(data, options, out, read.paths)
            write_report(out, findings, make_cards(findings, read.examples, max_suspects), max_suspects)
            discard(out / STATE_FILE)
            discard(embeddings_file(out / STATE_FILE))
            if not quiet:
                print_summary(findings, read.examples, out)
