"""With --quick, a script only shows that it still runs: in seconds, on stand-in data, and with nothing kept."""

import argparse
import sys
import tempfile
from functools import cache
from pathlib import Path

ON = (
    "--quick" in sys.argv
)  # known before the arguments are parsed, so that a script's constants can follow it


def parser(description):
    found = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    found.add_argument(
        "--quick", action="store_true", help="only show that the script runs, on stand-in data"
    )
    return found


def run_parts(description, parts):
    """A command line that runs the named functions, and by default all of them."""
    command = parser(description)
    command.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}")
    chosen = command.parse_args().parts or parts
    if unknown := set(chosen) - set(parts):
        command.error(f"there is no part {', '.join(sorted(unknown))}. Choose from {', '.join(parts)}.")
    for name in chosen:
        parts[name]()


def either(full, small):
    return small if ON else full


def folder(path):
    """Where to write: with --quick, a folder that goes when the script ends."""
    return Path(_scratch().name) if ON else Path(path)


@cache
def _scratch():
    return tempfile.TemporaryDirectory()
