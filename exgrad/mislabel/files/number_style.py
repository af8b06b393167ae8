"""How a column spells its numbers. The report's `labels.js` reads and shows numbers in the same style."""

import re
from collections.abc import Iterable
from statistics import mode
from typing import NamedTuple

import numpy as np

_SPELLED = re.compile(r"\s*(\D*?)(\d(?:[\d.,'’\s]*\d)?|[.,]\d+)(\D*?)\s*")
_MINUS = re.compile("[-−–(]")


class NumberStyle(NamedTuple):
    mark: str = "."
    group: str = ""
    decimals: int = 0  # at least
    positive: tuple[str, str] = ("", "")  # what stands before and after the digits
    negative: tuple[str, str] | None = None

    @classmethod
    def of(cls, cells: list[str], numbers: Iterable[float], decimal: str | None) -> "NumberStyle":
        marks, groups, decimals = [], [], []
        around: tuple[list[tuple[str, str]], ...] = ([], [])
        for cell, value in dict(zip(cells, numbers, strict=True)).items():
            if np.isfinite(value) and (found := _SPELLED.fullmatch(cell)):
                parts = re.split(r"(\D)", found[2])
                has_fraction = len(parts) > 1 and abs(value) < max(1, float("".join(parts[::2])) / 2)
                decimals.append(len(parts.pop()) if has_fraction else 0)
                marks += [parts.pop()] if has_fraction else []
                groups += ["".join(parts[1:2])] if abs(value) >= 1000 else []
                around[int(value < 0)].append((found[1], found[3]))
        group = mode(groups or [""])
        mark = mode(marks or [{".": ",", ",": "."}.get(group, decimal or ".")])
        signs = mode(around[0] or [("", "")]), mode(around[1]) if around[1] else None
        return cls(mark, group, min(decimals, default=0), *signs)

    def spell(self, number: float, old: str) -> str:
        """For a cell that held `old`, whose own unit stays."""
        whole, _, fraction = np.format_float_positional(abs(number), trim="-").partition(".")
        fraction = fraction.ljust(self.decimals, "0")
        digits = f"{int(whole):,}".replace(",", self.group) + (fraction and self.mark + fraction)
        found = _SPELLED.fullmatch(old)
        own = {bool(_MINUS.search(found[1] + found[3])): (found[1], found[3])} if found else {}
        before, after = own.get(False, self.positive)
        if number < 0:
            before, after = own.get(True, self.negative or ("-" + before.lstrip("+"), after))
        return before + digits + after
