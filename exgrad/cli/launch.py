"""How a command starts and ends: alone or under torchrun, and with one message if it fails."""

import gc
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
import typer

from exgrad.data import Ranks
from exgrad.errors import ExgradError


def printable(text: str) -> str:
    """Users' text without the control characters that would steer a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]+", " ", text)


@contextmanager
def torchrun_group(device: str) -> Iterator[Ranks]:
    """Join the other processes that torchrun started, if there are any."""
    if "LOCAL_RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        yield Ranks(None)
        return
    on_gpus = device == "cuda" and torch.cuda.is_available()
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    # Not the default group: parts of torch that are imported later hold on to that one for good.
    ranks = Ranks(dist.new_group())
    try:
        yield ranks
    finally:
        # gloo's threads end only with the last reference to the group. One that is still tidying up after
        # a collective when Python shuts down aborts the process.
        ranks.group = None
        dist.destroy_process_group()
        gc.collect()


@contextmanager
def reporting_errors(ranks: Ranks) -> Iterator[None]:
    try:
        with ranks.together():
            yield
    except (ExgradError, OSError, MemoryError) as error:
        if ranks.rank == 0:
            too_large = isinstance(error, MemoryError)
            message = "The data does not fit in memory. Check it in parts." if too_large else str(error)
            typer.echo(f"Error: {printable(message)}", err=True)
        # Torchrun ends all ranks when one exits, perhaps before the message is out.
        ranks.gather_objects(None)
        raise typer.Exit(2) from error
