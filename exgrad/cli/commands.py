"""The commands and their options. What they need is imported only when they run."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from exgrad import __version__
from exgrad.cli.launch import reporting_errors, torchrun_group

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _option(description: str, metavar: str | None = None) -> Any:
    return typer.Option(help=description, metavar=metavar)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"exgrad {__version__}")
        raise typer.Exit


@app.callback(no_args_is_help=True)
def exgrad(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Tools built on exact per-example gradients."""


@app.command()
def demo(out: Annotated[Path, _option("Folder for the results.", "DIR")] = Path("exgrad-demo")) -> None:
    """Show what exgrad does, on data that comes with it."""
    with reporting_errors():
        importlib.import_module("exgrad.cli.demo").run(out)


@app.command()
def mislabels(
    data: Annotated[
        Path,
        typer.Argument(
            metavar="DATA",
            help="A CSV, TSV, JSON, JSON Lines or ARFF file (also gzipped), Parquet, xlsx, an .npz with X and y, "
            "or a folder with one subfolder of images per class. A table may hold images or their paths. Exports of "
            "Label Studio, doccano, Prodigy, fastText and Hugging Face are read as they are.",
        ),
    ],
    label: Annotated[
        str | None,
        _option("The column with the labels, or one per annotator: A,B,C.  [default: label]", "COLUMN"),
    ] = None,
    annotator: Annotated[
        str | None, _option("Each row is a vote, by the annotator in this column.", "COLUMN")
    ] = None,
    item: Annotated[
        str | None,
        _option("With --annotator: what each vote is on.  [default: rows with equal inputs]", "COLUMN"),
    ] = None,
    task: Annotated[str, _option("classification, regression or multilabel.", "NAME")] = "classification",
    out: Annotated[Path, _option("Folder for the results.", "DIR")] = Path("exgrad-mislabels"),
    seed: Annotated[int, _option("The same seed gives the same result.", "N")] = 0,
    ignore: Annotated[
        list[str] | None, _option("A column to leave out. Repeat it, or separate names by commas.", "COLUMN")
    ] = None,
    encoder: Annotated[
        str | None, _option("A Hugging Face or timm/ model to embed the text or images with.", "NAME")
    ] = None,
    probabilities: Annotated[
        Path | None, _option("Your own held-out predictions (.npy or a table), as further evidence.", "FILE")
    ] = None,
    apply: Annotated[
        Path | None, _option("Write a copy of DATA, corrected by the report's decisions.csv.", "FILE")
    ] = None,
    max_suspects: Annotated[int, _option("The most rows that the report shows.", "N")] = 500,
    no_header: Annotated[
        bool,
        typer.Option(
            "--no-header", help="The first row is data. Columns are 1, 2, ...; the label is the last."
        ),
    ] = False,
    sheet: Annotated[str | None, _option("The sheet of a workbook.", "NAME")] = None,
    delimiter: Annotated[
        str | None, _option("What separates the columns, such as ';' or 'tab'.", "CHAR")
    ] = None,
    decimal: Annotated[str | None, _option("The decimal mark: '.' or ','.", "CHAR")] = None,
    encoding: Annotated[str | None, _option("The encoding of a text file.", "NAME")] = None,
    device: Annotated[str, _option("Where to train, such as cuda.", "NAME")] = "cpu",
    quiet: Annotated[bool, typer.Option("--quiet", help="Show neither progress nor summary.")] = False,
) -> None:
    """Rank the labels of a data set by how likely they are to be wrong.

    Writes report.html, summary.json and scores.csv. A run that was killed continues when started again.
    """
    with torchrun_group(device) as ranks, reporting_errors(ranks):
        from exgrad.cli import mislabels as command
        from exgrad.mislabel.files.options import ReadOptions

        options = ReadOptions(
            label,
            tuple(ignore or ()),
            sheet,
            delimiter,
            decimal,
            encoding,
            task,
            not no_header,
            annotator,
            item,
        )
        if apply is None:
            command.find(
                data,
                options,
                out,
                ranks,
                seed=seed,
                encoder=encoder,
                probabilities=probabilities,
                device=device,
                shown=max_suspects,
                quiet=quiet,
            )
        elif ranks.rank == 0:
            command.apply(data, options, apply, out, quiet=quiet)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line, and exit with status 0, or 2 on bad input."""
    app(args=arguments, prog_name="exgrad")
