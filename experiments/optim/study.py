"""The command line that the studies share."""

import argparse
from pathlib import Path

import torch

from exgrad.optim import compare


class Study:
    def __init__(self, description, parts):
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="the parts to run")
        parser.add_argument("--folder", type=Path, default=Path(__file__).parent / "runs", help="for results")
        parser.add_argument("--quick", action="store_true", help="two steps on toy data; nothing is stored")
        options = parser.parse_args()
        self.quick = options.quick
        self.folder = options.folder
        self.parts = options.only
        torch.set_num_threads(1)

    def compare(self, title, task, rivals, **settings):
        """`rivals` maps a name to the maker of an optimizer, and the rate at which its search starts."""
        settings["first_rates"] = {name: rate for name, (_, rate) in rivals.items()}
        if self.quick:
            settings |= {"steps": 2, "seeds": 1, "evaluations": 1, "progress": False}
        else:
            settings["folder"] = self.folder / title
        result = compare(**task, optimizers={name: make for name, (make, _) in rivals.items()}, **settings)
        print(f"\n{title}\n{result}\n{result.against(next(iter(rivals))).round(4)}", flush=True)
        if not self.quick:
            result.plot().savefig(self.folder / title / "figure.png", dpi=80)
        return result
