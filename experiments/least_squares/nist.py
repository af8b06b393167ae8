"""`minimize` with its defaults beside MINPACK, on NIST's 27 nonlinear regression problems from both starts.

python -m experiments.least_squares.nist FOLDER    # the .dat files of https://www.itl.nist.gov/div898/strd/nls/
"""

import argparse
import re
from dataclasses import dataclass
from math import pi
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import least_squares
from torch import Tensor, atan, cos, exp, sin

from exgrad.optim import LevenbergMarquardt

DIGITS = 4  # of every certified parameter, for a run to count


def _decays(b, x):
    return b[0] * exp(-b[1] * x) + b[2] * exp(-b[3] * x) + b[4] * exp(-b[5] * x)


def _peaks(b, x):
    return b[0] * exp(-b[1] * x) + sum(b[k] * exp(-(((x - b[k + 1]) / b[k + 2]) ** 2)) for k in (2, 5))


def _rational(b, x):
    degree = len(b) // 2
    powers = x[:, None] ** torch.arange(degree + 1)
    return powers @ b[: degree + 1] / (1 + powers[:, 1:] @ b[degree + 1 :])


def _cycles(b, x):
    waves = (12, b[1], b[2]), (b[3], b[4], b[5]), (b[6], b[7], b[8])
    return b[0] + sum(c * cos(2 * pi * x / period) + s * sin(2 * pi * x / period) for period, c, s in waves)


MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Chwirut": lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _cycles,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss": _peaks,
    "Hahn1": _rational,
    "Kirby2": _rational,
    "Lanczos": _decays,
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1a": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x, temperature: b[0] - b[1] * x * exp(-b[2] * temperature),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - atan(b[2] / (x - b[3])) / pi,
    "Thurber": _rational,
}


@dataclass
class Problem:
    name: str
    starts: Tensor
    certified: Tensor
    targets: Tensor
    inputs: Tensor

    def __post_init__(self):
        self.model = MODELS.get(self.name) or MODELS[self.name.rstrip("123")]

    def residuals(self, b):
        return self.model(b, *self.inputs) - self.targets

    def digits(self, b):
        return -((b - self.certified) / self.certified).abs().max().clamp_min(1e-11).log10().item()


def read(path):
    lines = path.read_text().splitlines()
    values = torch.from_numpy(np.loadtxt(re.findall(r"^ *b\d+ =(.*)", "\n".join(lines[40:60]), re.M))).T
    targets, *inputs = torch.from_numpy(np.loadtxt(lines[60:])).T
    return Problem(
        path.stem, values[:2], values[2], targets.log() if path.stem == "Nelson" else targets, inputs
    )


def made_up():
    x = torch.linspace(1, 800, 14, dtype=torch.float64)
    starts, certified = x.new_tensor([[500, 1e-4], [250, 5e-4]]), x.new_tensor([240, 5e-3])
    return Problem("Misra1a", starts, certified, MODELS["Misra1a"](certified, x), [x])


def ours(residuals, start):
    """The parameters, the number of Jacobians, and whether the method says that it converged."""
    b = start.clone().requires_grad_()
    fit = LevenbergMarquardt([b]).minimize(lambda: residuals(b))
    return b.detach(), fit.steps, fit.converged


def minpack(residuals, start):
    fit = least_squares(
        lambda b: residuals(torch.from_numpy(b)).numpy(),
        start.numpy(),
        lambda b: torch.func.jacrev(residuals)(torch.from_numpy(b)).numpy(),
        method="lm",
        x_scale="jac",
    )
    return torch.from_numpy(fit.x), fit.njev, fit.success


def run(method, problem, start, units):
    b, jacobians, converged = method(lambda b: problem.residuals(b * units), start / units)
    return problem.digits(b * units), jacobians, converged


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, nargs="?", help="holds NIST's .dat files")
    parser.add_argument(
        "--units", type=float, default=0, help="give each parameter a random unit, up to 10^±this"
    )
    parser.add_argument("--quick", action="store_true", help="one made-up problem, in place of the folder")
    options = parser.parse_args()
    paths = sorted(options.folder.glob("*.dat")) if options.folder else []
    if not (paths or options.quick):
        parser.error("pass a folder with NIST's .dat files.")
    torch.manual_seed(0)
    rows = []
    print(f"{'':14}{'minimize':34}MINPACK")
    for problem in [made_up()] if options.quick else map(read, paths):
        for number, start in enumerate(problem.starts, 1):
            units = 10 ** (options.units * torch.empty_like(start).uniform_(-1, 1))
            rows.append([run(method, problem, start, units) for method in (ours, minpack)])
            cells = (f"{d:4.1f} digits {j:4} J {'converged' if c else '':15}" for d, j, c in rows[-1])
            print(f"{problem.name:10}{number:2} ", *cells, flush=True)
    digits, jacobians, converged = np.array(rows, dtype=float).T
    for at, name in enumerate(("minimize", "MINPACK")):
        reached = digits[at] >= DIGITS
        print(
            f"{name}: {reached.sum()} of {len(rows)} reach {DIGITS} digits, {converged[at][~reached].sum():.0f} others "
            f"claim convergence; {np.median(jacobians[at]):g} Jacobians at the median"
        )
    print(f"The median ratio of Jacobians is {np.median(jacobians[0] / jacobians[1]):.2f}.")


if __name__ == "__main__":
    main()
