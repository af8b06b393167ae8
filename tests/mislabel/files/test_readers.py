"""Files as people save them give the same examples as clean ones, and bad files one clear message."""

import gzip
import io
import shutil
import sys
import unicodedata

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from exgrad import ExgradError
from exgrad.mislabel.features.examples import as_examples
from exgrad.mislabel.files import LabelledData
from exgrad.mislabel.files.cells import interpret
from exgrad.mislabel.files.data_file import ReadOptions
from exgrad.mislabel.files.dataset import Dataset
from tests.mislabel.problems import stripes


def csv(table, **options):
    return table.to_csv(index=False, lineterminator="\n", **options)


def json_lines(table):
    return table.to_json(orient="records", lines=True, force_ascii=False)


def workbook(sheets, **options):
    file = io.BytesIO()
    with pd.ExcelWriter(file, engine="openpyxl") as writer:
        for name, table in sheets.items():
            table.to_excel(writer, sheet_name=name, index=False, **options)
    return file.getvalue()


def npz(**arrays):
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


def german(number):
    return f"{number:,}".translate(str.maketrans(",.", ".,")) if number == number else "n/a"


def read(folder, name, content, **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return LabelledData(folder / name, ReadOptions(**options))


def cells_of(path):
    """The labels as text, and the other columns as they are stored."""
    data = Dataset(path, ReadOptions())
    return data.answers["text"].tolist(), data.inputs


FORMS = {
    "plain.csv": csv,
    "tabs.tsv": lambda t: csv(t, sep="\t"),
    "packed.CSV.gz": lambda t: gzip.compress(csv(t).encode()),
    "semicolons.csv": lambda t: csv(t, sep=";", decimal=","),
    "quoted-commas.csv": lambda t: csv(t, decimal=","),
    "thousands.csv": lambda t: csv(
        t.assign(**{n: t[n].map(german) for n in ("price", "count", "depth")}), sep=";"
    ),
    "money.csv": lambda t: csv(t.assign(price=t["price"].map("${:,}".format, na_action="ignore"))),
    "mark.csv": lambda t: csv(t).encode("utf-8-sig"),
    "utf-16.txt": lambda t: csv(t, sep="\t").encode("utf-16"),
    "utf-16-bare.csv": lambda t: csv(t).encode("utf-16-be"),
    "windows.csv": lambda t: csv(t).replace("\n", "\r\n").encode("cp1252"),
    "mac.csv": lambda t: unicodedata.normalize("NFD", csv(t)).replace("\n", "\r"),
    "blank-rows.csv": lambda t: "\n" + csv(t).replace("\n", "\n\n , ,,,\n"),
    "single-quotes.csv": lambda t: csv(t, quotechar="'"),
    "all-single-quotes.csv": lambda t: csv(t, quotechar="'", quoting=1, sep=";"),
    "title.csv": lambda t: "Export; label, May\nTarget:,label,,,\n\n" + csv(t),
    "hint.csv": lambda t: "sep=;\n" + csv(t, sep=";"),
    "spaces.csv": lambda t: csv(t, sep="|").replace("|", " | "),
    "capitals.csv": lambda t: csv(t.rename(columns={"label": " LABEL "})),
    "trailing.csv": lambda t: csv(t).replace("\n", ",\n"),
    "index.csv": lambda t: t.to_csv(),
    "plain.jsonl": json_lines,
    "untidy.jsonl.gz": lambda t: gzip.compress(
        json_lines(t).replace("label", "Label", 9).replace("\n", "\r\n\n").encode("utf-16")
    ),
    "plain.parquet": lambda t: t.to_parquet(),
    "categories.parquet": lambda t: t.astype({"label": "category", "city": "category"}).to_parquet(),
    "plain.xlsx": lambda t: workbook({"data": t}),
    "offset.xlsx": lambda t: workbook(
        {"about": pd.DataFrame({"a": [1], "b": [2]}), "data": t}, startrow=3, startcol=2
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_tables_own_values(name, table, tmp_path):
    data, labelled = read(tmp_path, name, FORMS[name](table)), table.drop(index=5)
    assert data.labels.classes[data.labels.codes].tolist() == labelled["label"].tolist()
    assert data.rows.tolist() == labelled.index.tolist() and data.unlabelled_rows == [5]
    expected = as_examples(labelled.drop(columns="label"), data.labels.codes)
    assert torch.equal(data.examples.features(None, 0), expected.features(None, 0))
    shown = dict(data.examples.cards([0])[0].fields)  # numbers stand there as the file spells them
    assert shown.keys() >= {"price", "depth", "count"} and shown["city"] == table["city"][0]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234.5", "(2.5)", "−3", "4 000", "5%", "?"], [1234.5, -2.5, -3, 4000, 5, np.nan]),
        (["1.234", "999", "1.234.567"], [1234, 999, 1234567]),
        (["0,125", "1,250"], [0.125, 1.25]),
        (["1e3", "inf", "#N/A"], [1000, np.inf, np.nan]),
        (["13.02.2024", "01.03.2024"], pd.to_datetime(["2024-02-13", "2024-03-01"])),
        (["02/13/2024", "03/01/2024"], pd.to_datetime(["2024-02-13", "2024-03-01"])),
        (["13 Feb 2024", "Mar 1, 2024"], pd.to_datetime(["2024-02-13", "2024-03-01"])),
        (["12", "A7", "B9"], ["12", "A7", "B9"]),
    ],
)
def test_cells_are_read_as_people_write_them(cells, expected):
    values = interpret(pd.DataFrame({"x": cells}), None, ";", [])
    np.testing.assert_array_equal(values["x"], expected)


def test_an_ambiguous_number_needs_the_decimal_mark():
    cells = pd.DataFrame({"x": ["1,234", "999"]})
    with pytest.raises(ExgradError, match=r"'1,234' may be 1234 or 1\.234.*--decimal"):
        interpret(cells, None, ";", [])
    assert interpret(cells, ",", ";", [])["x"].tolist() == [1.234, 999]
    assert interpret(cells.assign(y=["0.5", "2"]), None, ";", [])["x"].tolist() == [1234, 999]


def prices(spell="{}".format, **more):
    return pd.DataFrame(
        {"size": np.arange(20) % 7, "label": [spell(36159 + 811 * n) for n in range(20)], **more}
    )


def test_numeric_labels_have_the_files_decimal_mark_or_need_one(tmp_path):
    content = csv(prices(german, depth=["1,5", "2,25"] * 10), sep=";")
    assert read(tmp_path, "a.csv", content, task="regression").labels.values[0] == 36159
    with pytest.raises(ExgradError, match=r"'36\.159' may be 36\.159 or 36159.*--decimal"):
        read(tmp_path, "a.csv", csv(prices(german), sep=";"), task="regression")
    assert read(tmp_path, "a.csv", csv(prices(german)), task="regression").labels.values[0] == 36.159
    content = csv(prices("{:,}".format, depth=0.5, rooms=["1,2", "2,3"] * 10))
    assert read(tmp_path, "a.csv", content, task="regression").labels.values[0] == 36159


def test_a_point_that_comes_late_among_whole_numbers_is_not_taken_for_a_decimal_one(tmp_path):
    content = "visits,label\n" + "950,a\n12,b\n" * 40 + "36.159,a\n"
    with pytest.raises(ExgradError, match="'visits' is ambiguous"):
        read(tmp_path, "a.csv", content)
    assert read(tmp_path, "a.csv", content, decimal=",").examples._used["visits"].max() == 36159


@pytest.mark.parametrize("name", ["plain.csv", "plain.xlsx"])
@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_totals_are_no_examples_but_a_category_of_that_name_is(name, task, tmp_path):
    table = prices(int, kind=["part", "whole"] * 10)
    totals = pd.DataFrame({"size": ["Total:", "Average"], "label": [877270, 43863.5]})
    data = read(tmp_path, name, FORMS[name](pd.concat([table, totals])), task=task)
    assert data.unlabelled_rows == [20, 21]
    assert (
        "'total:'" in " ".join(data.notes) and data.examples._used["size"].tolist() == table["size"].tolist()
    )
    assert read(tmp_path, name, FORMS[name](table.replace("whole", "total")), task=task).unlabelled_rows == []


def test_a_repeated_header_is_no_empty_set_of_labels(table, tmp_path):
    assert read(tmp_path, "a.csv", csv(table) + csv(table), task="multilabel").unlabelled_rows == [90]


def test_doubtful_labels_and_cells_are_pointed_out(table, tmp_path):
    table.loc[0, "label"], table.loc[1, "label"] = "007 ", "na"
    table["depth"] = table["depth"].astype(object).where(table.index != 80, "deep")
    data = read(tmp_path, "a.csv", csv(table) + csv(table))
    assert data.labels.names == ["007", "NA", "None", "na"] and "'NA' and 'na'" in data.labels.notes[0]
    assert data.unlabelled_rows == [5, 90, 96]  # the second header is a row without a label
    notes = " ".join(data.notes)
    assert "'007 '" in notes and "'deep'" in notes and "Rows without a label: 3" in notes


def test_quotes_in_a_tsv_may_be_mere_text(tmp_path):
    (tmp_path / "a.tsv").write_text('text\tlabel\n"open\ta\nshut" it\tb\n')
    labels, inputs = cells_of(tmp_path / "a.tsv")
    assert inputs["text"].tolist() == ['"open', 'shut" it'] and labels == ["a", "b"]


def test_whole_numbers_with_a_gap_stay_whole_labels(table, tmp_path):
    table["label"] = table["label"].map({"007": 2, "NA": 10, "None": -1})
    assert read(tmp_path, "a.parquet", table.to_parquet()).labels.names == ["-1", "2", "10"]


def test_ignored_columns_are_gone(table, tmp_path):
    data = read(tmp_path, "a.csv", csv(table), ignore=("CITY, count",))
    assert [name for name, _ in data.examples.cards([0])[0].fields] == ["price", "depth"]


def test_a_nested_label_is_named_with_a_dot(tmp_path):
    lines = "".join(f'{{"x": {n / 7}, "meta": {{"kind": {n % 2}}}}}\n' for n in range(12))
    assert read(tmp_path, "a.jsonl", lines, label="meta.kind").labels.codes.tolist() == [0, 1] * 6


BAD = {
    "no-label.csv": (
        lambda t: csv(t.rename(columns={"label": "y"}), sep=";"),
        "'price', 'y', 'depth', 'count'",
    ),
    "two-labels.csv": (lambda t: csv(t.rename(columns={"city": "label"})), "2 columns named"),
    "two-delimiters.csv": (lambda t: "a;label;b,label,c\n" + "1;x;2,y,3\n" * 20, "ambiguous.*--delimiter"),
    "long-row.csv": (lambda t: csv(t) + "1,NA,2,3,Paris,France\n", "Line 92 .* 6 values"),
    "open-quote.csv": (lambda t: 'x,label\n1,a\n"2,b\n3,a\n', "line 3 .* does not close"),
    "apostrophe.csv": (lambda t: "x,label\nit's,a\n\"2,b\n3,a\n", "line 3 .* does not close"),
    "empty.csv": (lambda t: "", "no rows"),
    "header.csv": (lambda t: "x,label\n", "no rows"),
    "binary.csv": (lambda t: t.to_parquet(), "not text"),
    "cut.csv.gz": (lambda t: gzip.compress(csv(t).encode())[:200], "cannot be unpacked"),
    "cut.jsonl": (lambda t: json_lines(t)[:-9], "Line 90 .* not a JSON object"),
    "lists.jsonl": (lambda t: '{"x": 1, "label": ["a", "b"]}', "one class per row"),
    "cut.parquet": (lambda t: t.to_parquet()[:-9], "cannot be read as Parquet"),
    "text.xlsx": (csv, "cannot be read as a workbook"),
    "two-sheets.xlsx": (lambda t: workbook({"a": t, "b": t}), "ambiguous.*--sheet"),
    "table.pkl": (lambda t: b"", "Pickles are never loaded"),
    "objects.npz": (
        lambda t: npz(X=np.zeros(90), y=t["label"].to_numpy(object)),
        "allow_pickle.*never loaded",
    ),
    "other-names.npz": (lambda t: npz(a=[1], b=[2]), "no array 'X'.*'a', 'b'"),
    "lengths.npz": (lambda t: npz(X=np.zeros((4, 2)), y=[1, 2]), "one label per row"),
    "text.npz": (csv, "cannot be read as an .npz"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_gets_a_message_that_names_the_cause(name, table, tmp_path):
    with pytest.raises(ExgradError, match=BAD[name][1]):
        read(tmp_path, name, BAD[name][0](table))


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("packed.CSV.gz", "text_file.MAX_TABLE_BYTES"),
        ("plain.xlsx", "workbook.MAX_TABLE_BYTES"),
        ("plain.parquet", "parquet.MAX_ARRAY_BYTES"),
    ],
)
def test_the_size_limit_counts_unpacked_bytes(name, limit, table, tmp_path, monkeypatch):
    content = FORMS[name](pd.concat([table] * 5, ignore_index=True))
    monkeypatch.setattr(f"exgrad.mislabel.files.{limit}", len(content) + 1)
    with pytest.raises(ExgradError, match="size limit"):
        read(tmp_path, name, content)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ExgradError, match="pip install openpyxl"):
        read(tmp_path, "a.xlsx", b"")


def test_an_npz_may_hold_pictures_and_one_hot_labels(tmp_path):
    pixels, labels = stripes()
    data = read(tmp_path, "a.npz", npz(x=pixels, y=np.eye(2)[labels]))
    assert data.labels.codes.tolist() == labels.tolist() and data.examples.cards([0])[0].picture


@pytest.fixture
def images(tmp_path):
    for row, (pixels, label) in enumerate(zip(*stripes(12), strict=True)):
        (tmp_path / ["down", "level"][label]).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / ["down", "level"][label] / f"{row:02}.png")
    return tmp_path


def test_images_give_the_same_in_any_mode_and_orientation(images):
    expected = LabelledData(images, ReadOptions()).examples.features(None, 0)
    turned = Image.Exif()
    turned[0x0112] = 6
    paths = sorted(images.glob("down/*"))
    Image.open(paths[0]).convert("RGBA").save(paths[0])
    Image.open(paths[1]).convert("P").save(paths[1])
    Image.open(paths[2]).rotate(90).save(paths[2], exif=turned)
    for litter in ("down/.DS_Store", "down/._00.png", "level/Thumbs.db", "notes.txt"):
        (images / litter).write_text("x")
    (images / "level/again").symlink_to(images)
    Image.new("L", (9, 9)).save(images / "loose.png")
    data = LabelledData(images, ReadOptions())
    assert torch.equal(data.examples.features(None, 0), expected)
    assert data.paths[:2] == ["down/00.png", "down/02.png"] and data.unlabelled_rows == [12]
    assert data.notes[0] == "Left out because they are not images of a known type: 'notes.txt'."


def test_an_unreadable_image_is_named(images):
    path = images / "level/03.png"
    path.write_bytes(path.read_bytes()[:90])
    with pytest.raises(ExgradError, match=r"03\.png cannot be read as an image"):
        LabelledData(images, ReadOptions())


def test_splits_are_not_taken_for_classes(images):
    (images / "train").mkdir()
    for name in ("down", "level"):
        (images / name).rename(images / "train" / name)
    shutil.copytree(images / "train/down", images / "test/down")
    data = LabelledData(images, ReadOptions())
    assert data.labels.names == ["down", "level"] and data.splits == ["test"] * 6 + ["train"] * 12


def test_half_a_character_in_json_does_not_stop_the_reading(tmp_path):
    lines = "".join(f'{{"text": "cut \\ud83d", "x": {n / 7}, "label": {n % 2}}}\n' for n in range(12))
    assert read(tmp_path, "a.jsonl", lines).examples.cards([0])[0].fields[0] == ("text", "cut ?")


def test_a_column_of_splits_may_be_categorical_with_gaps(tmp_path):
    splits = pd.Categorical(["train", "test", None] * 4)
    table = pd.DataFrame({"x": np.sqrt(range(12)), "split": splits, "label": ["a", "b"] * 6})
    table.to_parquet(tmp_path / "a.parquet")
    assert LabelledData(tmp_path / "a.parquet", ReadOptions()).splits == ["train", "test", ""] * 4


@pytest.mark.parametrize("shape", [(1, 12), (6, 2)])
def test_an_array_of_labels_needs_a_row_for_each_example(shape, tmp_path):
    np.savez(tmp_path / "a.npz", X=np.eye(12), y=np.arange(12).reshape(shape) % 3)
    with pytest.raises(ExgradError, match="one label per row"):
        Dataset(tmp_path / "a.npz", ReadOptions())
