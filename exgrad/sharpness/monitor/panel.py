"""A monitor's history as one figure."""

from typing import TYPE_CHECKING

import numpy as np

from exgrad.data import require
from exgrad.errors import ExgradError

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_LAYER_NAMES, _LONGEST_NAME, _MOST_MARKERS = 14, 24, 30
_LAYER = "noise_scale/"


def draw(history: "pd.DataFrame") -> "Figure":
    if "noise_scale" not in history:
        raise ExgradError("No step has been measured, so there is nothing to plot. Call observe first.")
    pyplot = require("matplotlib.pyplot", extra="plot")
    table = history.set_index("step").replace([np.inf, -np.inf], np.nan)
    figure: Figure = pyplot.figure(figsize=(12, 6.4), layout="constrained")
    loss, norms, agreement, noise, layers, last = figure.subplots(2, 3).flat

    _lines(loss, table, "Loss of the batch", {"loss": None})
    norms.fill_between(table.index, table["norm/q10"], table["norm/q90"], alpha=0.25, label="10% to 90%")
    _lines(norms, table, "Gradient norms of the examples", {"norm/median": "median", "norm/max": "largest"})
    agreement.axhline(0, color="grey", linewidth=0.8)
    _lines(agreement, table, "Agreement (mean cosine)", {"agreement": None}, log=False)
    _lines(noise, table, "Gradient noise scale", {"noise_scale": "noise scale", "examples": "batch size"})
    _layers(layers, table)
    if "stability_ratio" in table and table["stability_ratio"].notna().any():
        last.axhline(1, color="grey", linewidth=0.8)
        _lines(last, table, "Sharpness over the optimizer's bound", {"stability_ratio": None}, log=False)
    elif "sharpness" in table:
        _lines(last, table, "Sharpness of the batch", {"sharpness": None})
    else:
        _lines(last, table, "Signal-to-noise ratio of the batch", {"snr": None})
    return figure


def _lines(
    ax: "Axes", table: "pd.DataFrame", title: str, labels: dict[str, str | None], log: bool = True
) -> None:
    shown = table[[key for key in labels if key in table]]
    for key, column in shown.items():
        known = column.dropna()
        ax.plot(known, marker="." if len(known) <= _MOST_MARKERS else "", linewidth=1.2, label=labels[key])
    least, most = shown.min().min(), shown.max().max()
    ax.set(title=title, xlabel="step", yscale="log" if log and least > 0 and most > 10 * least else "linear")
    ax.locator_params("x", integer=True, nbins=6)
    if len(labels) > 1:
        ax.legend(fontsize="small")


def _layers(ax: "Axes", table: "pd.DataFrame") -> None:
    latest = table[table["examples"] > 0].iloc[-1]
    scales = latest[[key for key in table if key.startswith(_LAYER)]]
    names = [key.removeprefix(_LAYER) for key in scales.index]
    ax.plot(scales.to_numpy(), range(len(names)), "o", markersize=4)
    if np.isfinite(latest["noise_scale"]):
        ax.axvline(latest["noise_scale"], color="grey", linewidth=0.8, label="all layers")
        ax.legend(fontsize="small")
    ticks = range(0, len(names), len(names) // (_MOST_LAYER_NAMES + 1) + 1)
    short = [name if len(name) <= _LONGEST_NAME else "…" + name[1 - _LONGEST_NAME :] for name in names]
    ax.set_yticks(ticks, [short[at] for at in ticks], fontsize="small", parse_math=False)
    ax.set(title="Noise scale by layer, at the end", xlabel="examples", ylim=(len(names) - 0.5, -0.5))
    ax.set_xscale("log" if scales.max() > 10 * scales.min() > 0 else "linear")
    ax.tick_params("x", which="minor", labelbottom=False)  # they overlap in a narrow panel
