"""Run a function on real gloo processes that talk over loopback."""

import multiprocessing
import os
import pickle
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

# Ranks are forked from one process that has done the slow imports.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["exgrad", "torch._dynamo", "pytest"])


def run_on_ranks(function, world_size=2, *, args=(), timeout=600):
    """Return `[function(rank, *args) for each rank]`, each computed in a process of its own.

    `function` is defined at the top of a module, and finds the default process group initialized. A rank
    that raises fails the test with its output.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job").write_bytes(pickle.dumps((function, args)))
        processes = [
            _CONTEXT.Process(target=_run_one_rank, args=(folder, rank, world_size, timeout))
            for rank in range(world_size)
        ]
        try:
            for process in processes:
                process.start()
            deadline = time.monotonic() + timeout
            while None in (codes := [process.exitcode for process in processes]):
                if any(codes) or time.monotonic() > deadline:
                    break
                time.sleep(0.05)
        finally:
            for process in multiprocessing.active_children():
                if process in processes:
                    process.kill()
                    process.join()
        if codes != [0] * world_size:
            logs = [f"--- {log.name}\n{log.read_text()}" for log in sorted(folder.glob("log*"))]
            raise AssertionError(f"exit codes {codes} (None: still running)\n" + "\n".join(logs))
        return [pickle.loads((folder / f"result{rank}").read_bytes()) for rank in range(world_size)]


def error_of(function, *args, **keywords):
    """What the call raises, as "Type: message", or None. For checks whose verdict a rank sends back."""
    try:
        function(*args, **keywords)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _run_one_rank(folder, rank, world_size, timeout):
    import warnings

    import torch
    import torch.distributed as dist

    from exgrad.errors import SlowPathWarning

    log = os.open(folder / f"log{rank}", os.O_WRONLY | os.O_CREAT)
    for stream in (1, 2):
        os.dup2(log, stream)
    os.environ.update(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    warnings.simplefilter("error", SlowPathWarning)
    function, args = pickle.loads((folder / "job").read_bytes())
    dist.init_process_group(
        "gloo",
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=world_size,
        timeout=timedelta(seconds=timeout),
    )
    (folder / f"result{rank}").write_bytes(pickle.dumps(function(rank, *args)))
    dist.barrier()
    # A gloo thread that is still tidying up after a collective when Python shuts down aborts the process.
    sys.stdout.flush()
    os._exit(0)
