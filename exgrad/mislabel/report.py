"""report.html."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from exgrad.mislabel.cards import Card
from exgrad.mislabel.findings import Findings
from exgrad.mislabel.results import as_cell, summarise, write_results

MAX_SUSPECTS = 500
_MIN_SUSPECTS = 30
_SHOWN_NEIGHBOURS = 5


def write_report(folder: Path, findings: Findings, cards: Mapping[int, Card], max_suspects: int) -> None:
    write_results(folder, findings, _page(findings, summarise(findings), cards, max_suspects))


def shown_examples(findings: Findings, max_suspects: int) -> list[int]:
    """The examples that the page needs cards for."""
    suspects = _suspects(findings, max_suspects)
    return sorted({*suspects.tolist(), *findings.neighbours[suspects, :_SHOWN_NEIGHBOURS].ravel().tolist()})


def _suspects(findings: Findings, limit: int) -> Any:
    ranking = findings.ranking
    return ranking[findings.flagged[ranking] | (np.arange(len(ranking)) < _MIN_SUSPECTS)][:limit]


def _page(findings: Findings, summary: dict[str, Any], cards: Mapping[int, Card], max_suspects: int) -> str:
    environment = Environment(
        loader=PackageLoader("exgrad.mislabel", "page"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["count"] = "{:,}".format
    environment.filters["percent"] = "{:.1%}".format
    suspects = _suspects(findings, max_suspects)
    return environment.get_template("report.html").render(
        found=findings,
        summary=summary,
        cards=cards,
        suspects=suspects.tolist(),
        shown_neighbours=_SHOWN_NEIGHBOURS,
        histogram=_histogram(findings),
        trajectories=_trajectories(findings, suspects),
        script_data={
            "classes": findings.classes,
            "cells": [as_cell(name) for name in findings.classes],
            # Decisions that the browser has kept apply to the same data only.
            "key": hashlib.sha256(
                json.dumps([findings.source, findings.classes]).encode()
                + findings.rows.tobytes()
                + findings.labels.tobytes()
            ).hexdigest(),
        },
    )


def _histogram(findings: Findings, bins: int = 48) -> dict[str, Any]:
    """Bars on a square-root scale, on which a thin tail of suspects still shows."""
    counts, edges = np.histogram(findings.scores, bins)
    flagged, _ = np.histogram(findings.scores[findings.flagged], edges)
    heights = np.sqrt(counts / counts.max())
    bars = zip(counts, flagged, heights, heights * flagged / np.maximum(counts, 1), strict=True)
    return {"bars": list(bars), "low": edges[0], "high": edges[-1]}


def _trajectories(findings: Findings, suspects: Any) -> dict[int, dict[str, Any]]:
    """Each suspect's margin, its class's median and zero, as heights between 0 (top) and 100."""
    typical = {
        label: np.median(findings.margins[findings.labels == label], axis=0)
        for label in np.unique(findings.labels[suspects])
    }
    drawn = {}
    for example in suspects.tolist():
        curves = np.stack([findings.margins[example], typical[findings.labels[example]]])
        curves = np.repeat(curves, 2, axis=1) if curves.shape[1] == 1 else curves
        top, bottom = max(curves.max(), 0.1), min(curves.min(), -0.1)
        across = np.linspace(0, 100, curves.shape[1])
        own, others = (
            " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(across, curve, strict=True))
            for curve in 100 * (top - curves) / (top - bottom)
        )
        drawn[example] = {"own": own, "typical": others, "zero": f"{100 * top / (top - bottom):.1f}"}
    return drawn
