"""How many of the first rows that a reviewer reads are wrong, in the fixed order and in one that learns.

The true labels stand in for the reviewer. "page" may only draw on the rows that the report holds.
"""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

from exgrad.mislabel.report.page_data import Selection
from exgrad.mislabel.report.writing import MAX_SUSPECTS
from experiments import quick
from experiments.mislabel import labellers
from experiments.mislabel.settings import GROUPS, Setting
from experiments.mislabel.tables import show

AT_ONCE = 20


def review(detector, wrong, count, allowed):
    rows = []
    while len(rows) < count:
        ranking = detector.next_rows(rows, wrong[rows], size=len(wrong))
        rows += ranking[np.isin(ranking, allowed)][:AT_ONCE].tolist()
    return 100 * wrong[rows].mean()


def measure(setting, count, seed):
    detector = setting.detector(seed)
    selection, wrong = Selection.of(detector._findings, MAX_SUSPECTS), setting.wrong
    return {
        "fixed": 100 * wrong[detector.next_rows([], [], size=count)].mean(),
        "next_rows": review(detector, wrong, count, np.arange(len(wrong))),
        "page": review(detector, wrong, count, selection.suspects + selection.reserve),
    }


def small(_):
    inputs, truth = (part[:300] for part in load_digits(return_X_y=True))
    yield Setting("digits, few-shot", inputs, labellers.few_shot_table(inputs, truth, 0, shots=2), truth)


def main():
    parser = quick.parser(__doc__)
    parser.add_argument("folder", type=Path, nargs=quick.either(None, "?"), help="where the data sets are")
    parser.add_argument("--groups", nargs="+", choices=list(GROUPS), default=["real"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    options, count = parser.parse_args(), quick.either(300, 40)
    for make in quick.either([GROUPS[name] for name in options.groups], [small]):
        shares = {
            f"{setting.name}, seed {seed}": measure(setting, count, seed)
            for setting in make(options.folder)
            for seed in options.seeds
        }
        show(f"Wrong among the first {count} rows read, in %", shares)


if __name__ == "__main__":
    main()
