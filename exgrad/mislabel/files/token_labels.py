"""Labels of tokens, spans and regions, which must not pass for classes of whole rows."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from exgrad.errors import ExgradError
from exgrad.mislabel.label_sets import split_labels

_SAMPLE = 500
_TAGS = re.compile(r"((O|[BIELSU]-[\w./$-]+)([\s;,|]+|$))+")
_SPANS = re.compile(r"""\[\s*[\[(]\s*\d+\s*,\s*\d+\s*,|['"](start|start_offset|begin|x|points|rle)['"]\s*:""")
TOKEN_COLUMNS = re.compile(r"(?i)\w*(ner|pos|chunk|bio|iob)_(tags|labels)|spans|entities|tokens")


def labels_of_tokens(path: Path, hint: str = "") -> ExgradError:
    return ExgradError(
        f"{path} holds labels of tokens or spans within each row (or of regions in a picture), but this command "
        'judges labels of whole rows. For tokens, train a tagger and follow it with Tracker(task="tokens") in Python.'
        + hint
    )


def _are_tags(cells: Sequence[str]) -> bool:
    """Whether these are tags such as O, B-PER and I-PER, one or many to a cell."""
    cells = [re.sub(r"""[\[\]'"]""", "", cell).strip() for cell in cells if cell.strip()]
    marks = {tag[:2].strip(" ;,|") for cell in cells for tag in re.split(r"[\s;,|]+", cell)}
    return "O" in marks and bool(marks & {"B-", "I-"}) and all(map(_TAGS.fullmatch, cells))


def is_conll(text: str) -> bool:
    """A line per token, which ends in its tag, and an empty line after each sentence."""
    lines = [line.split() for line in text[:100_000].splitlines()[:-1] if not line.startswith("#")]
    return [] in lines and _are_tags([words[-1] for words in lines if words])


def require_whole_rows(values: Sequence[Any], cells: Sequence[str], width: int, path: Path) -> None:
    """`values` are the labels as stored, and `cells` as text. `width` counts the other columns."""
    sample = cells[:_SAMPLE]
    lists = [split_labels(cell) for cell in sample]
    # A set names no class twice. A table with a row per token is fine if it has features to go by.
    repeats = sum(len(set(items)) < len(items) > 3 for items in lists) > len(lists) / 4
    tagged = _are_tags(sample) and (width < 5 or any(len(cell.split()) > 1 for cell in sample))
    if (
        tagged
        or (repeats and len(set(map(len, lists))) > 1)
        or any(map(_SPANS.search, set(map(str, values))))
    ):
        raise labels_of_tokens(path)
