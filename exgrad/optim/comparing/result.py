"""A comparison's table and figure."""

import math
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy import stats

from exgrad.data import require
from exgrad.optim.comparing.rival import Runs

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROUNDING = 1e-6


class Comparison:
    """What `compare` returns, with an example there. It prints as its `table`, a DataFrame with a row for each rival.

    `curves` has each reported run's validation loss by step and seconds, and `search` each tried rate's final loss.
    """

    def __init__(self, tuning: Runs, reported: Runs) -> None:
        self.search = pd.DataFrame(
            [(name, 2.0**exponent, run.loss, run.failure) for (name, exponent, _), run in tuning.items()],
            columns=["name", "rate", "loss", "failure"],
        )
        self.curves = pd.DataFrame(
            [(name, seed, *point) for (name, _, seed), run in reported.items() for point in run.curve],
            columns=["name", "seed", "step", "seconds", "loss"],
        )
        rates = {name: 2.0**exponent for name, exponent, _ in reported}
        ends = self.curves.groupby(["seed", "name"]).last()
        self._losses = ends["loss"].replace(math.inf, math.nan).unstack()[list(rates)]
        table = pd.DataFrame({"rate": pd.Series(rates)}).rename_axis("name")
        table["loss"] = self._losses.mean(skipna=False).fillna(math.inf)
        table["stderr"] = self._losses.sem(skipna=False)
        table["seconds"] = ends["seconds"].groupby("name").mean()
        shortest = table["seconds"][table["loss"] < math.inf].min()
        by_run = self.curves.groupby(["name", "seed"])[["seconds", "loss"]]
        in_time = by_run.apply(lambda run: np.interp(shortest, run["seconds"], run["loss"]))
        table["equal_time_loss"] = in_time.groupby("name").mean()
        self.table = table.join(self.against(table["loss"].idxmin()))
        failures = {name: run.failure for (name, _, _), run in reported.items() if run.failure}
        self.table["note"] = [failures.get(name) or self._doubt(name, rate) for name, rate in rates.items()]

    def against(self, name: str) -> pd.DataFrame:
        """Each rival's loss minus that of `name`, seed by seed: the mean, its standard error, and a t-test at 5%."""
        pairs = self._losses.sub(self._losses[name], axis=0)
        difference = pairs.mean(skipna=False)
        error = pairs.sem(skipna=False)
        margin = error * stats.t.ppf(0.975, len(pairs) - 1) + _ROUNDING * self._losses[name].abs().mean()
        verdicts = {
            "failed": self._losses.isna().any(),
            "baseline": pairs.columns == name,
            "worse": difference > margin,
            "better": difference < -margin,
            "level": margin.notna(),
        }
        verdict = np.select(list(verdicts.values()), list(verdicts), "unknown")
        return pd.DataFrame({"difference": difference, "difference_stderr": error, "verdict": verdict})

    def _doubt(self, name: str, rate: float) -> str:
        tried = self.search[self.search["name"] == name].set_index("rate")["loss"]
        worse = tried.index[tried > tried[rate]]
        return "" if worse.min() < rate < worse.max() else "no rate on one side of this one was worse"

    def __repr__(self) -> str:
        figures = self.table.drop(columns="note").to_string(float_format="{:.4g}".format, index_names=False)
        return "\n".join([figures, *(f"{name}: {note}" for name, note in self.table["note"].items() if note)])

    def plot(self) -> "Figure":
        """The mean validation loss by steps and by seconds, and the search's final losses by rate."""
        pyplot = require("matplotlib.pyplot", extra="plot")
        figure: Figure = pyplot.figure(figsize=(13, 4), layout="constrained")
        by_step, by_second, by_rate = figure.subplots(1, 3, sharey=True)
        for name in self.table.index:
            mean = self.curves[self.curves["name"] == name].groupby("step")[["seconds", "loss"]].mean()
            by_step.plot(mean.index, mean["loss"])
            by_second.plot(mean["seconds"], mean["loss"])
            by_rate.plot("rate", "loss", "o-", data=self.search[self.search["name"] == name])
        by_step.set(xlabel="steps", ylabel="validation loss")
        by_second.set(xlabel="seconds of training")
        by_rate.set(xlabel="rate", xscale="log")
        by_second.legend(by_second.lines, [name.replace("$", r"\$") for name in self.table.index])
        # The untrained model and the runs that blew up would flatten all else.
        untrained = self.curves["loss"][self.curves["step"] == 0].max()
        shown = self.curves["loss"][(self.curves["step"] > 0) & (self.curves["loss"] < untrained)]
        if shown.min() < shown.max():
            by_step.set(yscale="log" if 0 < 10 * shown.min() < shown.max() else "linear")
            by_step.set(ylim=(shown.min() - 0.01 * abs(shown.min()), shown.max() + 0.01 * abs(shown.max())))
        return figure
