"""In every text format, all bytes outside the changed cells and the dropped rows stay as they were.

A file is put together from random pieces, so the right copy is the same pieces with a few exchanged.
"""

import csv
import gzip
import json
import random
from typing import NamedTuple

import pytest

from exgrad.mislabel.corrections.apply import write_corrected_copy
from exgrad.mislabel.files.data_file import ReadOptions
from exgrad.mislabel.report.results import as_cell

CLASSES = ["cat", "007", "NA", "é ß", "a,b;c|d", 'say "hi"', "it's", "=1", "{x}"]
NUMBERS = ["1.10", "1e3", "-0.0", "123456789012345678901234567890", "0.1000000000000000055"]
TEXTS = [
    "00001",
    "é",
    "",
    "label",
    'a "b" c',
    "x,y;z|w\tv",
    "two\nlines",
    "cr\r\nlf",
    '{"label": 1}',
    "a\\",
    "%",
]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]


class Row(NamedTuple):
    before: str
    spell: object  # from a class to its cell in this row
    after: str
    gap: str  # what follows the row, and belongs to none


def spaces(rng):
    return " " * rng.choice([0, 0, 1, 3])


def delimited(rng, size, end):
    delimiter, place = rng.choice(",;\t|"), rng.randrange(4)

    def spell(text, quoted):
        needs_quotes = quoted or any(mark in text for mark in f'"\r\n{delimiter}')
        return '"' + text.replace('"', '""') + '"' if needs_quotes else text

    def row():
        cells = [
            spaces(rng) + spell(rng.choice(NUMBERS + TEXTS), rng.random() < 0.3) + spaces(rng)
            for _ in range(3)
        ]
        quoted = rng.random() < 0.5
        return Row(
            "".join(cell + delimiter for cell in cells[:place]) + spaces(rng),
            # A cell that had quotes keeps them.
            lambda label, old: spell(label, spell(old, quoted).startswith('"')),
            spaces(rng) + "".join(delimiter + cell for cell in cells[place:]) + end,
            rng.choice(["", "", end, " " + delimiter + end]),
        )

    names = ["a", "b", "c"]
    names.insert(place, "label")
    head = rng.choice(["", end, f"A title{end}{end}"]) + delimiter.join(names) + end
    return "a.csv", head, [row() for _ in range(size)], ""


def unquoted_tsv(rng, size, end):
    rows = [
        Row(f'"{rng.choice(NUMBERS)} "in\t{spaces(rng)}', lambda label, _: label, end, "")
        for _ in range(size)
    ]
    return "a.tsv", f"a\tlabel{end}", rows, ""


def json_rows(rng, size, inner_gap, end, gaps):
    def entry(key):
        value = rng.choice([*NUMBERS, "null", '[1.0 ,{"label":2}]', '{"label" : "decoy"}', '"\\/"'])
        text = json.dumps(rng.choice(TEXTS), ensure_ascii=False)
        return f'{inner_gap}"{key}"{spaces(rng)}:{spaces(rng)}{rng.choice([value, text])}{spaces(rng)}'

    def row():
        entries, place = [entry(key) for key in rng.sample("abc", 3)], rng.randrange(4)
        return Row(
            "{" + "".join(one + "," for one in entries[:place]) + f'{inner_gap}"label":{spaces(rng)}',
            lambda label, _: json.dumps(label, ensure_ascii=False),
            spaces(rng) + "".join("," + one for one in entries[place:]) + "}" + end,
            rng.choice(gaps),
        )

    return [row() for _ in range(size)]


def json_lines(rng, size, end):
    return "a.jsonl", "", json_rows(rng, size, spaces(rng), end, ["", "", end]), ""


def json_array(rng, size, end):
    return (
        "a.json",
        "[" + spaces(rng),
        json_rows(rng, size, rng.choice(["", end + "  "]), "", [""]),
        end + "]" + end,
    )


def arff(rng, size, end):
    def spell(text, _=None):
        plain = text and not set(text) & set(" ,'\"{}%\\\t\r\n")
        escapes = {"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r", "\t": "\\t"}
        return text if plain else f"'{text.translate(str.maketrans(escapes))}'"

    def row():
        number, text = rng.choice(NUMBERS), spell(rng.choice(TEXTS))
        gap = rng.choice(["", "", end, f"% a, comment{end}"])
        if sparse:
            return Row(f"{{0 {number},{spaces(rng)}1 ", spell, f", 2 {text}}}{end}", gap)
        return Row(f"{spaces(rng)}{number},{spaces(rng)}", spell, f"{spaces(rng)},{text}{end}", gap)

    sparse = rng.random() < 0.4
    declared = [
        "@relation r",
        "@attribute a numeric",
        f"@attribute label {{{','.join(map(spell, CLASSES))}}}",
    ]
    return (
        "a.arff",
        end.join([*declared, "@attribute b string", "@data", ""]),
        [row() for _ in range(size)],
        "",
    )


@pytest.mark.parametrize("form", [delimited, unquoted_tsv, json_lines, json_array, arff])
def test_all_other_bytes_stay(form, tmp_path):
    for seed in range(60):
        rng = random.Random(seed)
        end, encoding, packed = rng.choice(["\n", "\r\n", "\r"]), rng.choice(ENCODINGS), rng.random() < 0.2
        name, head, rows, tail = form(rng, rng.randint(8, 16), end)
        labels = rng.choices(CLASSES, k=len(rows))
        decided = {row: rng.choice([None, rng.choice(labels)]) for row in rng.sample(range(len(rows)), 6)}
        if rng.random() < 0.5:
            rows[-1] = rows[-1]._replace(after=rows[-1].after.removesuffix(end), gap="")
        comma = f"{spaces(rng)},{end}" if form is json_array else ""

        def content(new_labels):
            pieces = []
            for row, old, new in zip(rows, labels, new_labels, strict=True):  # noqa: B023
                pieces.append(
                    row.gap if new is None else row.before + row.spell(new, old) + row.after + row.gap
                )
            return (head + comma.join(filter(None, pieces)) + tail).encode(encoding)  # noqa: B023

        original = gzip.compress(content(labels)) if packed else content(labels)
        (path := tmp_path / (name + ".gz" * packed)).write_bytes(original)
        with (tmp_path / "decisions.csv").open("w", newline="", encoding="utf-8") as file:
            lines = [
                [row, as_cell(labels[row]), "relabel" if new else "drop", as_cell(new or "")]
                for row, new in decided.items()
            ]
            csv.writer(file).writerows([["row", "label", "decision", "new_label"], *lines])
        write_corrected_copy(
            path, ReadOptions(), tmp_path / "decisions.csv", copy := tmp_path / f"new-{path.name}"
        )

        found = gzip.decompress(copy.read_bytes()) if packed else copy.read_bytes()
        assert found == content([decided.get(row, label) for row, label in enumerate(labels)]), seed
        assert path.read_bytes() == original


@pytest.mark.parametrize(
    ("name", "before", "label", "after"),
    [
        ("a.csv", "x,y,label\n1,2,a\n3\n", "", "x,y,label\n1,2,a\n3,,a\n"),
        ("a.jsonl", '{"label": "a"}\n{ "x": 1.10 }', "", '{"label": "a"}\n{ "x": 1.10, "label": "a" }'),
        (
            "a.jsonl",
            '{"label": "a"}\n{"label": 1, "label": "b"}',
            "b",
            '{"label": "a"}\n{"label": 1, "label": "a"}',
        ),
        ("a.arff", "{1 a}\n{0 1, 2 3}\n", "b", "{1 a}\n{0 1, 1 a,2 3}\n"),
        ("a.arff", "{1 a}\n{0 1}\n", "b", "{1 a}\n{0 1,1 a}\n"),
    ],
)
def test_a_row_without_a_label_cell_gains_one(name, before, label, after, tmp_path):
    head = (
        "@relation r\n@attribute x real\n@attribute label {b,a}\n@attribute y real\n@data\n"
        * name.endswith("arff")
    )
    (tmp_path / name).write_text(head + before)
    (tmp_path / "decisions.csv").write_text(f"row,label,decision,new_label\n1,{label},relabel,a\n")
    write_corrected_copy(tmp_path / name, ReadOptions(), tmp_path / "decisions.csv", tmp_path / f"new-{name}")
    assert (tmp_path / f"new-{name}").read_text() == head + after
