"""The commands. What they need is imported only when they run, so that --help is quick."""

from collections.abc import Sequence
from pathlib import Path

import typer

from exgrad import __version__
from exgrad.cli.launch import reporting_errors
from exgrad.cli.mislabels import mislabels, option
from exgrad.data import Ranks

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback(no_args_is_help=True, invoke_without_command=True)
def exgrad(version: bool = typer.Option(False, "--version", help="Show the version and exit.")) -> None:
    """Tools built on exact per-example gradients."""
    if version:
        typer.echo(f"exgrad {__version__}")
        raise typer.Exit


@app.command()
def demo(out: Path = option("DIR", "Folder for the results.", "exgrad-demo")) -> None:
    """Show what exgrad does, on data that comes with it."""
    from exgrad.cli.demo import run

    with reporting_errors(Ranks(None)):
        run(out)


app.command()(mislabels)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line, and exit with status 0, or 2 on bad input."""
    app(args=arguments, prog_name="exgrad")
