import gzip
import io

import numpy as np
import openpyxl
import pandas as pd
import pytest
from PIL import Image

from exgrad.mislabel.corrections.apply import apply_command
from exgrad.mislabel.files import LabelledData
from exgrad.mislabel.files.data_file import ReadOptions
from tests.mislabel.files.test_readers import FORMS, cells_of, csv, npz, workbook
from tests.mislabel.problems import stripes

HEADER = "row,label,decision,new_label\n"
DECISIONS = HEADER + "3,NA,relabel,007\n40,None,relabel,NA\n77,007,keep,007\n"


@pytest.fixture
def apply(exgrad, tmp_path):
    def run(name, content, decisions=DECISIONS, out=tmp_path, options=()):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        (tmp_path / "decisions.csv").write_text(decisions)
        return exgrad(
            "mislabels", tmp_path / name, "--apply", tmp_path / "decisions.csv", "--out", out, *options
        )

    return run


@pytest.mark.parametrize(
    "name",
    ["packed.CSV.gz", "blank-rows.csv", "utf-16.txt", "untidy.jsonl.gz", "categories.parquet", "offset.xlsx"],
)
def test_only_the_relabelled_cells_change(name, table, apply, tmp_path):
    assert "Changed 2 labels" in apply(name, FORMS[name](table)).stdout
    old_labels, old_inputs = cells_of(tmp_path / name)
    labels, inputs = cells_of(tmp_path / name.replace(".", ".corrected.", 1))
    assert old_labels == table["label"].fillna("").tolist()
    table.loc[[3, 40], "label"] = ["007", "NA"]
    assert labels == table["label"].fillna("").tolist()
    pd.testing.assert_frame_equal(inputs, old_inputs)


def test_a_text_file_keeps_its_bytes(apply, tmp_path):
    text = 'Título\r\n\r\nx;Label\r\n"1,50";a\r\n\r\n"two\nlines";a\r\n007;b'
    apply("a.csv.gz", gzip.compress(text.encode("cp1252")), HEADER + "1,a,relabel,b\n", tmp_path / "b.csv.gz")
    assert gzip.decompress((tmp_path / "b.csv.gz").read_bytes()) == text.replace('s";a', 's";b').encode(
        "cp1252"
    )


def test_a_label_like_a_formula_stays_text_in_a_workbook(apply, tmp_path):
    book = openpyxl.Workbook()
    for row in (["x", "label"], [1, "a"], [2, "=1+1"]):
        book.active.append(row)
    book.active["B3"].data_type = "s"
    book.save(tmp_path / "a.xlsx")
    apply("a.xlsx", (tmp_path / "a.xlsx").read_bytes(), HEADER + "0,a,relabel,'=1+1\n")
    cell = openpyxl.load_workbook(tmp_path / "a.corrected.xlsx").active["B2"]
    assert (cell.value, cell.data_type) == ("=1+1", "s")


@pytest.mark.parametrize(
    ("decisions", "message"),
    [
        (HEADER + "900,NA,keep,NA", "rows 0 to 89"),
        (HEADER + "0,7,relabel,NA", "labelled '7', but it is labelled '007'"),
        (HEADER + "3,NA,relabel,owl", "not a class of the data"),
        (HEADER + "3,NA,delete,", "'keep', 'relabel' or 'drop'"),
        (HEADER + "3,NA,relabel,", "not a class of the data"),
        (DECISIONS + "3,NA,drop,", "two different decisions for row 3"),
        (HEADER.replace("\n", ",fingerprint\n") + "3,NA,keep,NA,abcdefghijkl", "made for other data"),
        (DECISIONS + "3,NA,keep,NA", "two different decisions for row 3"),
        ("row,label,score\n3,NA,1", "not a list of decisions"),
    ],
)
def test_decisions_that_do_not_fit_change_nothing(decisions, message, table, apply, tmp_path):
    result = apply("a.csv", FORMS["plain.csv"](table), decisions)
    assert result.exit_code == 2 and message in result.stderr
    assert not (tmp_path / "a.corrected.csv").exists()


def test_the_original_is_never_overwritten(table, apply, tmp_path):
    (tmp_path / "link.csv").symlink_to(tmp_path / "a.csv")
    for out in ("a.csv", "link.csv", "new/../a.csv"):
        result = apply("a.csv", FORMS["plain.csv"](table), out=tmp_path / out)
        assert result.exit_code == 2 and "would overwrite" in result.stderr
        assert (tmp_path / "a.csv").read_text() == FORMS["plain.csv"](table)


@pytest.mark.parametrize("name", ["plain.csv", "untidy.jsonl.gz", "categories.parquet", "offset.xlsx"])
def test_dropped_rows_are_left_out(name, table, apply, tmp_path):
    result = apply(name, FORMS[name](table), DECISIONS + "4,NA,drop,\n5,,drop,\n89,None,DROP,None")
    assert "Changed 2 labels, dropped 3 rows" in result.stdout
    _, old_inputs = cells_of(tmp_path / name)
    labels, inputs = cells_of(tmp_path / name.replace(".", ".corrected.", 1))
    table.loc[[3, 40], "label"] = ["007", "NA"]
    assert labels == table["label"].drop([4, 5, 89]).tolist()
    pd.testing.assert_frame_equal(inputs, old_inputs.drop([4, 5, 89]).reset_index(drop=True))


def test_rows_of_a_workbook_with_formulas_keep_their_numbers(apply, tmp_path):
    table = pd.DataFrame({"x": [1, 2, 3], "twice": ["=2*A2", "=2*A3", "=2*A4"], "label": list("aba")})
    assert "emptied" in apply("a.xlsx", workbook({"s": table}), HEADER + "1,b,drop,").stdout
    rows = list(openpyxl.load_workbook(tmp_path / "a.corrected.xlsx").active.values)
    assert rows[1:] == [(1, "=2*A2", "a"), (None, None, None), (3, "=2*A4", "a")]


def downloaded(path, *decisions):
    """What the page writes for (row, label, decision, new label, suffix of the fingerprint)."""
    data = LabelledData(path, ReadOptions())
    names = dict(zip(data.rows, data.fingerprints, strict=True))
    lines = [
        f"{row},{label},{made},{new},{names[row]}{''.join(rest)}\n"
        for row, label, made, new, *rest in decisions
    ]
    return HEADER.replace("\n", ",fingerprint\n") + "".join(lines)


def test_decisions_follow_their_rows(table, apply, tmp_path):
    (tmp_path / "first.csv").write_text(csv(table))
    decisions = downloaded(tmp_path / "first.csv", (3, "NA", "relabel", "007"), (40, "None", "drop", ""))
    moved = table.iloc[::-1, ::-1].drop(10)
    result = apply("a.jsonl", FORMS["plain.jsonl"](moved), decisions)
    assert "found by their content: 2" in result.stdout
    moved.loc[3, "label"] = "007"
    assert (tmp_path / "a.corrected.jsonl").read_text() == FORMS["plain.jsonl"](moved.drop(40))

    assert "is corrected already" in apply("b.csv", csv(moved), decisions).stderr
    table.loc[40, "depth"] += 0.001
    assert "1 of the 2 decisions" in apply("b.csv", csv(table), decisions).stderr
    assert not (tmp_path / "b.corrected.csv").exists()


def test_dropping_one_of_two_equal_rows_never_drops_the_other(table, apply, tmp_path):
    (tmp_path / "first.csv").write_text(twice := csv(pd.concat([table, table[:1]])))
    decisions = downloaded(tmp_path / "first.csv", (0, "007", "drop", "", "-1-of-2"))
    apply("a.csv", twice, decisions)
    assert (once := (tmp_path / "a.corrected.csv").read_text()) == csv(pd.concat([table[1:], table[:1]]))
    assert apply("b.csv", once, decisions).exit_code == 2


@pytest.mark.parametrize(
    ("task", "name", "before", "decision", "after"),
    [
        (
            "regression",
            "a.csv",
            "x;label\n1;1,50\n2;2,25 €\n",
            "1,2.25,relabel,-3.5",
            "x;label\n1;1,50\n2;-3,50 €\n",
        ),
        (
            "regression",
            "a.csv",
            'x,label\n1,"1,5"\n2,2\n',
            "1,2.0,relabel,3.5",
            'x,label\n1,"1,5"\n2,"3,5"\n',
        ),
        (
            "regression",
            "a.csv",
            'x,label\n1,"1,500"\n2,2\n',
            "1,2,relabel,3.5",
            'x,label\n1,"1,500"\n2,3.5\n',
        ),
        ("regression", "a.jsonl", '{"label":1}\n{"label":2}', "1,2,relabel,7.0", '{"label":1}\n{"label":7}'),
        ("multilabel", "a.csv", "x,label\n1,b | a\n2,c\n", "1,c,relabel,c;a", "x,label\n1,b | a\n2,a | c\n"),
        ("multilabel", "a.csv", 'x,label\n1,"b,a"\n2,\n', "1,,relabel,a;b", 'x,label\n1,"b,a"\n2,"a,b"\n'),
        (
            "multilabel",
            "a.tsv",
            "x\tlabel\n1\t['a']\n2\t['b']",
            "1,b,relabel,a;b",
            "x\tlabel\n1\t['a']\n2\t['a', 'b']",
        ),
        (
            "multilabel",
            "a.json",
            '[{"label":[10,2]},{"x":1}]',
            "1,,relabel,10;2",
            '[{"label":[10,2]},{"x":1, "label": [2, 10]}]',
        ),
        (
            "multilabel",
            "a.json",
            '[{"label":["a"]},{"label":["b"]}]',
            "1,b,relabel,",
            '[{"label":["a"]},{"label":[]}]',
        ),
    ],
)
def test_a_new_value_or_set_is_spelled_like_the_others(task, name, before, decision, after, apply, tmp_path):
    apply(name, before, HEADER + decision, options=["--task", task])
    assert (tmp_path / name.replace(".", ".corrected.")).read_text() == after


@pytest.mark.parametrize(
    ("task", "labels", "decision", "expected"),
    [
        ("regression", pd.array([1, 2, None], "Int32"), "1,2,relabel,7", pd.array([1, 7, None], "Int32")),
        ("regression", pd.array([1, 2, None], "Int32"), "1,2,relabel,7.5", [1, 7.5, np.nan]),
        ("regression", np.float32([0.1, 0.2, 0.3]), "1,0.2,relabel,0.7", np.float32([0.1, 0.7, 0.3])),
        ("classification", [True, False, True], "1,False,relabel,True", [True, True, True]),
        ("classification", pd.Categorical([5, 6, 5]), "1,6,drop,", [5, 5]),
        ("multilabel", [["a"], ["b"], []], "1,b,relabel,b;a", [["a"], ["a", "b"], []]),
    ],
)
def test_parquet_keeps_the_labels_type_if_it_can(task, labels, decision, expected, apply, tmp_path):
    content = pd.DataFrame({"x": [1, 2, 3], "label": labels}).to_parquet()
    apply("a.parquet", content, HEADER + decision, options=["--task", task])
    found = pd.read_parquet(tmp_path / "a.corrected.parquet")["label"]
    pd.testing.assert_series_equal(found, pd.Series(expected, name="label"))


@pytest.mark.parametrize(
    "spelled", [np.uint8, lambda labels: np.eye(2, dtype=bool)[labels], lambda labels: np.array(labels, str)]
)
def test_an_archive_is_corrected_in_every_array(spelled, apply, tmp_path):
    inputs = np.arange(8.0).reshape(4, 2)
    content = npz(X=inputs, y=spelled([0, 1, 0, 1]), ids=np.arange(4), names=["a", "b"])
    apply("a.npz", content, HEADER + "0,0,relabel,1\n1,1,drop,")
    found = np.load(io.BytesIO((tmp_path / "a.corrected.npz").read_bytes()))
    expected = {
        "X": inputs[[0, 2, 3]],
        "y": spelled([1, 0, 1]),
        "ids": np.array([0, 2, 3]),
        "names": np.array(["a", "b"]),
    }
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


def contents(folder):
    return {
        file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()
    }


def save_pictures(folder, names, start=0):
    for name, pixels in zip(names, stripes()[0][start:], strict=False):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / name)


@pytest.mark.parametrize("split", ["", "train/"])
def test_a_folder_is_copied_with_its_pictures_moved(split, exgrad, tmp_path):
    data = tmp_path / "pets"
    save_pictures(
        data,
        [f"{split}{kind}/{number}.png" for kind in ("cat", "dog") for number in range(6)]
        + [f"{split}owl/0.png"],
    )
    (data / "LICENSE").write_text("free")
    (data / split / "yak").mkdir()
    data.chmod(0o700)
    before = contents(data)
    decisions = tmp_path / "decisions.csv"
    decisions.write_text(downloaded(data, (0, "cat", "relabel", "dog"), (12, "owl", "drop", "")))
    assert "inside" in exgrad("mislabels", data, "--apply", decisions, "--out", data / "out").stderr
    assert (
        "Changed 1 label, dropped 1 row"
        in exgrad("mislabels", data, "--apply", decisions, "--out", tmp_path).stdout
    )

    expected = before | {f"{split}dog/0-2.png": before[f"{split}cat/0.png"]}
    del expected[f"{split}cat/0.png"], expected[f"{split}owl/0.png"]
    assert contents(tmp_path / "pets.corrected") == expected and contents(data) == before
    assert not (tmp_path / "pets.corrected" / split / "owl").exists()
    assert (tmp_path / "pets.corrected" / split / "yak").is_dir()
    assert (tmp_path / "pets.corrected").stat().st_mode == data.stat().st_mode
    assert "exists already" in exgrad("mislabels", data, "--apply", decisions, "--out", tmp_path).stderr
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["decisions.csv", "pets", "pets.corrected"]


def test_a_table_of_paths_is_known_by_its_pictures(apply, tmp_path):
    table = pd.DataFrame({"file": [f"images/{number}.png" for number in range(12)], "label": list("ab" * 6)})
    save_pictures(tmp_path, table["file"])
    (tmp_path / "a.csv").write_text(csv(table))
    decisions = downloaded(tmp_path / "a.csv", (0, "a", "relabel", "b"), (1, "b", "drop", ""))
    assert "Note" not in apply("a.csv", csv(table), decisions).stdout
    assert (tmp_path / "a.corrected.csv").read_text() == csv(table.drop(1)).replace("/0.png,a", "/0.png,b")
    assert apply_command(tmp_path / "a.csv", ReadOptions(), tmp_path / "out", ["images/0.png"]).endswith(
        tmp_path.name
    )
    assert apply_command(tmp_path / "a.csv", ReadOptions(), tmp_path / "out", ["row 0"]).endswith("out")
    assert "paths still count from" in apply("a.csv", csv(table), decisions, tmp_path / "out").stdout
    save_pictures(tmp_path, table["file"], start=20)
    assert "made for other data" in apply("a.csv", csv(table), decisions).stderr


def test_a_shard_without_a_decision_keeps_its_bytes(table, exgrad, tmp_path):
    (data := tmp_path / "shards").mkdir()
    for split in ("test", "train"):
        table.to_parquet(data / f"{split}.parquet", compression="gzip")
    (tmp_path / "decisions.csv").write_text(DECISIONS)
    exgrad("mislabels", data, "--apply", tmp_path / "decisions.csv", "--out", tmp_path)
    before, after = contents(data), contents(tmp_path / "shards.corrected")
    assert after["train.parquet"] == before["train.parquet"]
    assert after["test.parquet"] != before["test.parquet"]
