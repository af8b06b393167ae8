"""`--apply` changes the rows that the reviewer saw, or nothing."""

import json
import os

import numpy as np
import pandas as pd
import pytest
import torch

from exgrad.errors import ExgradError
from exgrad.mislabel import fingerprints
from exgrad.mislabel.corrections.apply import write_corrected_copy
from exgrad.mislabel.files.data_file import ReadOptions

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "id": [f"{row:04}" for row in range(120)],
        **{name: RNG.normal(size=120) for name in "abc"},
        "kind": RNG.choice(["x", "y"], 120),
        "text": [f"the words of row {row}" for row in range(120)],
        "label": RNG.choice(["cat", "dog"], 120),
    }
)


def download(path, names, labels, rows, *, column="input_fingerprint", data=True, **more):
    """What the page writes when `rows` are dropped in a report on rows with these fingerprints and labels."""
    seen = pd.DataFrame(
        {"row": range(len(names)), "label": list(labels), "decision": "drop", "new_label": ""}
    )
    copy = seen.groupby([names, "label"]).cumcount() + 1
    copies = seen.groupby(names)["row"].transform("size")
    seen[column] = names + ("-" + copy.astype(str) + "-of-" + copies.astype(str)).where(copies > 1, "")
    seen = seen.assign(**{"data": fingerprints.of_data(names)} if data else {}, **more)
    seen.iloc[rows].to_csv(path, index=False)
    return path


def dropped(table, decisions, **options):
    """The rows that a copy of `table` lacks."""
    source, copy = decisions.with_name("a.txt"), decisions.with_name("copy.txt")
    copy.unlink(missing_ok=True)
    table.to_csv(source, index=False)
    try:
        write_corrected_copy(source, ReadOptions(**options), decisions, copy)
    except ExgradError:
        assert not copy.exists()
        raise
    before, after = (file.read_text().splitlines()[1:] for file in (source, copy))
    gone = []
    for row, line in enumerate(before):
        if after[row - len(gone) : row - len(gone) + 1] != [line]:
            gone.append(row)
    return gone


def as_pandas_reads_it(table):
    return table.map(repr).apply(pd.to_numeric)


FORMS = {
    "with the label": fingerprints.of_inputs,
    "all columns": lambda table: fingerprints.of_inputs(table.drop(columns="label")),
    "some columns": lambda table: fingerprints.of_inputs(table[["a", "kind"]]),
    "an array": lambda table: fingerprints.of_inputs(table[["a", "b", "c"]].to_numpy()),
    "read by pandas": lambda table: fingerprints.of_inputs(
        as_pandas_reads_it(table[["a", "b", "c"]]).to_numpy()
    ),
    "float32": lambda table: fingerprints.of_inputs(table[["a", "c"]].to_numpy(np.float32)),
    "batches": lambda table: fingerprints.of_batch(
        torch.tensor(table[["a", "b", "c"]].to_numpy()).float(), len(table)
    ),
    "texts": lambda table: fingerprints.of_inputs(table["text"].tolist()),
}


@pytest.mark.parametrize("form", FORMS)
def test_rows_of_a_shuffled_split_are_found_in_any_form(form, tmp_path):
    split = TABLE.sample(80, random_state=0)
    decisions = download(tmp_path / "d.csv", FORMS[form](split), split["label"], [0, 5, 9])
    assert dropped(TABLE, decisions) == sorted(split.index[[0, 5, 9]])


def test_named_columns_are_found_in_a_wide_table(tmp_path):
    table = pd.DataFrame(RNG.normal(size=(30, 20))).add_prefix("x").assign(label=TABLE["label"])
    names = list(table.columns[:20:2])
    given = fingerprints.of_inputs(table[names][::-1])
    decisions = download(
        tmp_path / "d.csv", given, table["label"][::-1], [0], input_columns=json.dumps(names)
    )
    assert dropped(table, decisions) == [29]


def test_inputs_that_the_file_lacks_go_by_number_only_if_the_labels_tell(tmp_path):
    table = TABLE[["a", "label"]]
    scaled = fingerprints.of_inputs(2 * table[["a"]].to_numpy())
    many = list(range(30))
    assert dropped(table, download(tmp_path / "d.csv", scaled, table["label"], many, data=False)) == many
    for labels, rows, data in [
        (table["label"], [3], False),
        (table["label"], many, True),
        (table["label"][::-1], many, False),
    ]:
        with pytest.raises(ExgradError, match=r"no telling which rows.*delete the column input_fingerprint"):
            dropped(table, download(tmp_path / "d.csv", scaled, labels, rows, data=data))
    values = table.assign(label=TABLE["b"])
    decisions = download(tmp_path / "d.csv", scaled, values["label"].astype(np.float32), [3, 7])
    assert dropped(values, decisions, task="regression") == [3, 7]


def test_rows_that_python_could_not_tell_apart_count_only_in_their_order(tmp_path):
    table = TABLE[["id", "text", "label"]].copy()
    table.loc[119, ["text", "label"]] = table.loc[0, ["text", "label"]]
    for order in (table, table[::-1]):
        download(tmp_path / "d.csv", fingerprints.of_inputs(order[["text"]]), order["label"], [0, 1, 2])
        assert dropped(order, tmp_path / "d.csv") == [0, 1, 2]
    with pytest.raises(ExgradError, match=r"too many rows are alike.*rows '0' of"):
        dropped(table, tmp_path / "d.csv")


@pytest.mark.parametrize("data", [True, False])
def test_a_few_categories_do_not_carry_a_decision_into_other_data(data, tmp_path):
    january = TABLE[["kind", "label"]]
    names = fingerprints.of_table(january[["kind"]])
    decisions = download(tmp_path / "d.csv", names, january["label"], [50], column="fingerprint", data=data)
    assert len(dropped(january, decisions)) == 1
    with pytest.raises(ExgradError, match="other data"):
        dropped(january[::-1], decisions)
    if data:  # even where the row's number fits
        with pytest.raises(ExgradError, match="other data"):
            dropped(pd.concat([january, january[::-1]]), decisions)


def downloads(folder, *files):
    """Each is (name, the table that it is about, the rows dropped, its time)."""
    for name, table, rows, time in files:
        names = fingerprints.of_table(table.drop(columns="label"))
        download(folder / name, names, table["label"], rows, column="fingerprint", data=False)
        os.utime(folder / name, (10**9 + time,) * 2)
    return folder / files[0][0]


@pytest.mark.parametrize(
    ("named", "other", "rows", "time"),
    [
        ("decisions.csv", "decisions (1).csv", [2], 60),
        ("decisions.csv", "decisions(1).csv", [], 60),
        ("decisions.csv", "decisions-1.csv", [1, 2], 0),
        ("decisions (1).csv", "decisions (2).csv", [2], -0.1),
        ("decisions (3).csv", "decisions.csv", [2], 60),
        ("decisions.csv", "final.csv", [2], 60),
    ],
)
def test_a_newer_download_stops_the_older(named, other, rows, time, tmp_path):
    unrelated = ("decisions (9).csv", TABLE.assign(a=0), [4], 999)
    older = downloads(tmp_path, (named, TABLE, [1], 0), (other, TABLE, rows, time), unrelated)
    with pytest.raises(ExgradError, match="is newer") as raised:
        dropped(TABLE, older)
    assert f'--apply "{tmp_path / other}"' in str(raised.value)
    assert dropped(TABLE, tmp_path / other) == rows


def test_an_equal_download_or_another_file_stops_nothing(tmp_path):
    older = downloads(tmp_path, ("decisions.csv", TABLE, [1], 0), ("decisions (1).csv", TABLE, [1], 60))
    (tmp_path / "decisions (2).csv").write_bytes(b"\xff\x00")
    TABLE.to_csv(tmp_path / "more.csv")
    assert dropped(TABLE, older) == [1]


@pytest.mark.parametrize(
    ("cells", "number", "expected"),
    [
        (["31.2%", "45.9%"], 40, "40.0%"),
        (["$312,000", "$459.00", "$2"], 1483200.5, "$1,483,200.5"),
        (["312.000 €", "1.459.400 €"], 483200, "483.200 €"),
        (["1 312,50", "7,25"], -4000.125, "-4 000,125"),
        (["1'200.00", "(5.00)"], -7, "(7.00)"),
        (["$-5", "$6"], -0.5, "$-0.5"),
        (["-$5", "$6"], 3, "$3"),
        (["£5", "$6", "$7"], -8, "-£8"),
        (["0.5", "12"], 1e-7, "0.0000001"),
        (["1e-3", "2e-3"], 0.004, "0.004"),
    ],
)
def test_a_number_is_written_as_its_column_spells_numbers(cells, number, expected, tmp_path):
    pd.DataFrame({"x": 1, "label": cells}).to_csv(tmp_path / "a.csv", index=False, sep=";")
    (tmp_path / "d.csv").write_text(f"row;label;decision;new_label\n0;{cells[0]};relabel;{number}\n", "utf-8")
    write_corrected_copy(
        tmp_path / "a.csv", ReadOptions(task="regression"), tmp_path / "d.csv", tmp_path / "b.csv"
    )
    assert pd.read_csv(tmp_path / "b.csv", sep=";", dtype=str)["label"].tolist() == [expected, *cells[1:]]


def test_the_named_one_of_equal_rows_is_dropped_and_unlabelled_ones_do_not_count(tmp_path):
    table = TABLE[["text", "label"]].copy()
    table.loc[[10, 20, 30]] = table.loc[0].tolist()
    table.loc[10, "label"] = None
    seen = table.dropna()
    names = fingerprints.of_table(seen[["text"]])
    decisions = download(tmp_path / "d.csv", names, seen["label"], [19], column="fingerprint")
    assert dropped(table, decisions) == [20]
    with pytest.raises(ExgradError, match="whose content the data does not have"):
        dropped(table.drop(0), decisions)


@pytest.mark.parametrize(("task", "label"), [("classification", "owl"), ("regression", 1.001)])
def test_a_mended_label_stops_a_decision_from_python(task, label, tmp_path):
    table = TABLE[["a"]].assign(label=1.0 if task == "regression" else "cat")
    decisions = download(tmp_path / "d.csv", fingerprints.of_inputs(table[["a"]]), table["label"], [3])
    table.loc[3, "label"] = label
    with pytest.raises(ExgradError, match="is corrected already"):
        dropped(table, decisions, task=task)


@pytest.mark.parametrize("second", ["0,a,relabel,c,,", "0,a,drop,,abcdefghijkl,samedata"])
def test_a_later_file_counts_if_only_a_class_differs_or_it_names_the_same_data(second, tmp_path):
    for number, line in enumerate(["0,a,relabel,b,,samedata", second]):
        header = "row,label,decision,new_label,fingerprint,data\n"
        (tmp_path / f"decisions ({number}).csv").write_text(header + line)
    with pytest.raises(ExgradError, match="is newer"):
        dropped(pd.DataFrame({"x": [1, 2, 3], "label": list("abc")}), tmp_path / "decisions (0).csv")


@pytest.mark.parametrize(
    ("lines", "message"), [("0,a,drop,\n1,b,drop,", "drops every row"), ("last,b,drop,", "rows 0 to 1")]
)
def test_neither_every_row_nor_one_without_a_number_is_dropped(lines, message, tmp_path):
    (tmp_path / "d.csv").write_text("row,label,decision,new_label\n" + lines)
    with pytest.raises(ExgradError, match=message):
        dropped(pd.DataFrame({"x": [1, 2], "label": list("ab")}), tmp_path / "d.csv")
