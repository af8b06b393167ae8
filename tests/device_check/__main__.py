"""Checks exgrad on this machine's GPU, and writes one small report that you can send us.

It compares the tests' models with the plain loop and every public call with the CPU, then times the benchmark's main
rows beside torch.func and any other peer that is installed. It downloads nothing, and ends within ten minutes.
"""

import argparse
import importlib.util
import platform
import sys
import time
import warnings
from functools import partial
from pathlib import Path

NEEDED = "torch", "numpy", "opt_einsum"  # without any other package, only the checks that use it are left out
SECONDS = {"Public calls": 90, "Models": 300, "Speed": 480}  # no further item of a part starts after this


def checked(title, checks, deadline):
    """A part of the report, and whether anything was wrong."""
    findings, done, wrong = [], 0, 0
    for name, check in checks.items():
        if time.monotonic() > deadline:
            break
        done += 1
        try:
            findings += [f"- `{name}`: {remark}" for remark in check() or ()]
        except ModuleNotFoundError as error:
            done -= 1
            findings.append(f"- `{name}`: skipped, since {error.name} is not installed")
        except Exception as error:
            wrong += 1
            findings.append(
                f"- `{name}`: FAILED with {type(error).__name__}: {' '.join(str(error).split())[:300]}"
            )
    return [f"## {title}\n", f"{done} of {len(checks)} ran, and {wrong} failed.\n", *findings, ""], wrong


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.device_check", description=__doc__)
    parser.add_argument(
        "--device", help="a torch device, simulated-cuda or simulated-mps; by default the accelerator"
    )
    parser.add_argument("--report", type=Path, default=Path("gpu-check.md"))
    options, start = parser.parse_args(), time.monotonic()
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        parser.error(
            f"exgrad cannot run without {' and '.join(missing)}. Install with pip, or copy onto PYTHONPATH."
        )

    import torch

    from benchmarks.peers import results
    from tests.device_check import calls, zoo
    from tests.simulated import FLAVOURS, SPARSE_CASES, device_named
    from tests.zoo import CASES

    if options.device is None and not torch.accelerator.is_available():
        parser.error("torch finds no accelerator here. Pass --device cpu, or a simulated one.")
    device = device_named(options.device) if options.device else torch.accelerator.current_accelerator()
    is_simulated = options.device in FLAVOURS
    warnings.simplefilter("ignore")
    name = options.device if is_simulated else results.machine(device, torch.get_num_threads())["processor"]
    lines = [f"# exgrad on {name}\n", f"torch {torch.__version__}, Python {platform.python_version()}\n"]
    cases = [key for key in CASES if not (is_simulated and key in SPARSE_CASES)]
    parts = {
        "Public calls": {key: partial(calls.compare, key, device) for key in calls.CALLS},
        "Models": {key: partial(zoo.compare, CASES[key], device) for key in cases},
    }
    failures = 0
    for title, checks in parts.items():
        found, wrong = checked(title, checks, start + SECONDS[title])
        lines, failures = lines + found, failures + wrong
        options.report.write_text("\n".join(lines), encoding="utf-8")  # in case the device crashes later
    try:
        from tests.device_check import speed

        found, wrong = speed.report(device, start + SECONDS["Speed"], is_simulated)
    except ModuleNotFoundError as error:
        found, wrong = [f"Skipped, since {error.name} is not installed."], 0
    lines, failures = [*lines, "## Speed\n", *found], failures + wrong
    options.report.write_text(report := "\n".join(lines) + "\n", encoding="utf-8")
    print(f"{report}\nWritten to {options.report}, after {time.monotonic() - start:.0f} s.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
