"""Several labels in one cell of text."""

import json
import re

_SEPARATOR = re.compile("[;|,]")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")


def join_labels(names: list[str]) -> str:
    """The text that `split_labels` turns into `names`."""
    joined = ";".join(names)
    return joined if split_labels(joined) == names else json.dumps(names, ensure_ascii=False)


def split_labels(cell: str) -> list[str]:
    """The labels in a text such as `cat; dog`, `cat|dog`, `cat,dog` or `['cat', 'dog']`."""
    cell = cell.strip()
    parts = _SEPARATOR.split(cell)
    if re.fullmatch(r"\[[^\[\]]*\]|\[\s*['\"].*\]|\{.*\}|\((['\"].*|[\d, ]*)\)", cell, re.DOTALL):
        quoted = _QUOTED.findall(cell) if cell[1:].lstrip()[:1] in "'\"" else []
        bare = re.split(r"[;|,]|(?<=\d)\s+(?=\d)", cell[1:-1])  # NumPy prints no commas
        parts = [_unquote(item) for item in quoted] or bare
    return [part.strip() for part in parts if part.strip()]


def _unquote(item: str) -> str:
    try:
        return str(json.loads(item, strict=False))
    except ValueError:
        return re.sub(r"\\(.)", r"\1", item[1:-1])
