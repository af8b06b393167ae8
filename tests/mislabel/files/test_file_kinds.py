"""Files without a header, ARFF, JSON arrays, tables of pictures, splits, and the labels of other tasks."""

import json
import struct
import zlib

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from exgrad import ExgradError
from exgrad.mislabel.files import LabelledData
from exgrad.mislabel.files.data_file import Edits, ReadOptions
from exgrad.mislabel.files.opening import open_file
from exgrad.mislabel.files.probabilities import read_probabilities
from exgrad.mislabel.files.text_file import TextFile
from tests.mislabel.files.test_readers import cells_of, csv, npz, read, workbook
from tests.mislabel.problems import blobs, sentences, stripes


@pytest.fixture
def last(table):
    """With the label in the last column."""
    return table[["price", "depth", "count", "label"]].dropna()


def assert_same(data, expected):
    assert data.labels.names == expected.labels.names and (data.labels.values == expected.labels.values).all()
    assert torch.equal(data.examples.features(None, 0), expected.examples.features(None, 0))


HEADERLESS = {
    "a.data": lambda t: csv(t, header=False),
    "trailing.csv": lambda t: csv(t, header=False).replace("\n", ",\r\n").encode("utf-8-sig"),
    "german.csv": lambda t: csv(t, header=False, sep=";", decimal=","),
    "spaces.data": lambda t: csv(t, header=False, sep=" ").replace(" ", "  "),
    "a.xlsx": lambda t: workbook({"data": t}, header=False),
}


@pytest.mark.parametrize("name", HEADERLESS)
def test_a_file_without_a_header_keeps_its_first_row(name, last, tmp_path):
    data = read(tmp_path, name, HEADERLESS[name](last), header=False)
    assert_same(data, read(tmp_path, "plain.csv", csv(last)))
    assert data.lines[0] == 1 and list(data.examples.shown) == ["1", "2", "3"]
    for label in (None, "007"):
        with pytest.raises(ExgradError, match="--no-header"):
            read(tmp_path, name, HEADERLESS[name](last), label=label)


def test_texts_without_a_header_are_noticed_and_a_label_named_like_a_class_is_not_refused(tmp_path):
    texts, truth = sentences(20)
    table = pd.DataFrame({"spam": np.array(["ham", "spam"])[truth], "text": texts})
    with pytest.raises(ExgradError, match="has no header"):
        read(tmp_path, "a.tsv", csv(table, sep="\t", header=False), label="ham")
    assert (
        len(read(tmp_path, "a.tsv", csv(table, sep="\t", header=False), label="1", header=False).rows) == 20
    )
    assert len(read(tmp_path, "a.csv", csv(table), label="spam").rows) == 20


def test_a_json_array_is_read_with_each_rows_line(table, tmp_path):
    data = read(
        tmp_path, "a.json", table.to_json(orient="records", indent=1).replace("\n", "\r\n").encode("utf-16")
    )
    assert_same(data, read(tmp_path, "a.csv", csv(table)))
    assert data.lines[:2].tolist() == [2, 9]
    for content in (table.to_json(), table.to_json(orient="values"), table.to_json(orient="records")[:-1]):
        with pytest.raises(ExgradError, match="orient='records'"):
            read(tmp_path, "a.json", content)


ARFF = """% A comment
@RELATION pets
@attribute 'body weight'\tREAL
@attribute note string
@attribute seen date "yyyy-MM-dd"
@attribute Class {cat, 'big dog'}

@DATA
1.5,'it\\'s, well',2024-01-31,cat
% another
?, "plain", 2024-02-01, 'big dog'
{0 3, 1 sparse, 2 2024-02-02, 3 'big dog'}
"""


def test_arff_has_quotes_gaps_dates_and_sparse_rows(tmp_path):
    (tmp_path / "a.arff").write_bytes(ARFF.replace("\n", "\r\n").encode("utf-8-sig"))
    labels, inputs = cells_of(tmp_path / "a.arff")
    assert labels == ["cat", "big dog", "big dog"]
    assert open_file(tmp_path / "a.arff", ReadOptions()).lines == [9, 11, 12]
    assert inputs["body weight"].tolist() == [1.5, None, 3]
    assert inputs["note"].tolist() == ["it's, well", "plain", "sparse"]
    with pytest.raises(ExgradError, match="line 13"):
        read(tmp_path, "a.arff", ARFF + "1,x,2024-01-01,owl\n")


def test_arff_may_have_tabs_and_fractions_in_an_integer(tmp_path):
    header = "@relation r\n@attribute x integer\n@attribute note string\n@attribute class {a,b}\n@data\n"
    (tmp_path / "a.arff").write_text(header + "0.25\t'a\tb'\ta\n3,\tc\t,\tb\n")
    labels, inputs = cells_of(tmp_path / "a.arff")
    assert inputs.to_numpy().tolist() == [[0.25, "a\tb"], [3, "c"]] and labels == ["a", "b"]


def test_a_spreadsheets_errors_are_missing_numbers(last, tmp_path):
    errors = pd.Series(
        ["#DIV/0!", "#WERT!", "#NAME?", "#N/A", "#¡VALOR!", "#####", "Err:502"] * 3, last.index[:21]
    )
    data = read(tmp_path, "a.csv", csv(last.assign(price=errors.combine_first(last["price"].astype(object)))))
    assert_same(data, read(tmp_path, "b.csv", csv(last.assign(price=last["price"][21:]))))
    assert "'price'" in data.notes[0] and "'#DIV/0!'" in data.notes[0]


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("cell", ["É", "ÀÉÎÕÜ ÇÃO", "5 € ±2° ™"])
def test_text_comes_back_as_the_same_bytes(cell, encoding, tmp_path):
    text = "x,label\r\n" + f"{cell},1\r\n" * 12
    (tmp_path / "a.csv").write_bytes(text.encode(encoding))
    file = TextFile(tmp_path / "a.csv", None)
    file.write([], None, tmp_path / "b.csv", Edits([], frozenset(), []))
    assert file.text == text and (tmp_path / "b.csv").read_bytes() == text.encode(encoding)
    assert bool(file.notes) == (encoding == "cp1252")


@pytest.fixture
def pictures(tmp_path):
    """A table of the paths of pictures, which lie in one folder per class."""
    pixels, labels = stripes(12)
    paths = sorted(f"{label}/{row:02}.png" for row, label in enumerate(labels))
    for path in paths:
        (tmp_path / "images" / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[int(path[2:4])]).save(tmp_path / "images" / path)
    return pd.DataFrame({"file": paths, "label": [path[0] for path in paths]})


@pytest.mark.parametrize("spelling", ["images/{}", ".\\images\\{}", "{}", "ROOT/images/{}"])
def test_a_table_of_paths_gives_what_the_folder_gives(spelling, pictures, tmp_path):
    paths = pictures["file"].map(spelling.replace("ROOT", str(tmp_path)).format)
    data = read(tmp_path, "a.csv", csv(pictures.assign(file=paths, id=range(12))))
    assert_same(data, LabelledData(tmp_path / "images", ReadOptions()))
    assert data.paths == paths.tolist()


@pytest.mark.parametrize("form", ["bytes and paths", "bytes", "paths"])
def test_parquet_may_hold_pictures_as_hugging_face_stores_them(form, pictures, tmp_path):
    cells = [
        {
            "bytes": (tmp_path / "images" / path).read_bytes() if "bytes" in form else None,
            "path": path if "paths" in form else None,
        }
        for path in pictures["file"]
    ]
    data = read(tmp_path, "a.parquet", pictures.assign(file=cells).to_parquet())
    assert_same(data, LabelledData(tmp_path / "images", ReadOptions()))


def test_other_columns_count_beside_the_pictures_and_a_split_column_is_no_feature(pictures, tmp_path):
    table = pictures.assign(weight=np.arange(12) ** 2 % 7 / 2, subset=["train", "test"] * 6)
    data = read(tmp_path, "a.csv", csv(table))
    data.examples.features(None, 0)
    assert set(data.examples.feature_columns) == {None, "weight"} and data.splits == ["train", "test"] * 6


def test_pictures_that_are_not_there_are_named(pictures, tmp_path):
    elsewhere = pictures.assign(file="gone/" + pictures["file"])
    with pytest.raises(ExgradError, match=r"'gone/0/00\.png', but they are not in"):
        read(tmp_path, "a.csv", csv(elsewhere))
    assert "left out" in read(tmp_path, "a.csv", csv(elsewhere.assign(x=np.arange(12) / 7))).notes[0]
    (tmp_path / "images/1/03.png").unlink()
    with pytest.raises(ExgradError, match=r"03\.png cannot be read"):
        read(tmp_path, "a.csv", csv(pictures))


@pytest.mark.parametrize(("deep", "factor"), [(slice(1), 257), (slice(None), 257), (slice(None), 16)])
def test_sixteen_bits_keep_a_pictures_contrast_against_the_others(deep, factor, pictures, tmp_path):
    paths = [tmp_path / "images" / path for path in pictures["file"]]
    Image.open(paths[0]).point(lambda value: value // 3).save(paths[0])
    expected = LabelledData(tmp_path / "images", ReadOptions()).examples._pixels
    for path in paths[deep]:
        Image.fromarray(np.asarray(Image.open(path)).astype(np.uint16) * factor).save(path)
    found = LabelledData(tmp_path / "images", ReadOptions()).examples._pixels
    np.testing.assert_allclose(found / found.max(), expected / expected.max(), atol=0.015)


def colour_png(values):
    """With 16 bits a channel, which Pillow cannot write."""
    rows = b"".join(b"\0" + row.astype(">u2").repeat(3).tobytes() for row in values)
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", *values.shape, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(rows),
        b"IEND",
    ]
    framed = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def test_sixteen_bits_of_colour_are_read_or_refused_but_never_black(pictures, tmp_path):
    folder = tmp_path / "images"
    expected = LabelledData(folder, ReadOptions())
    originals = {path: np.asarray(Image.open(path)).astype(int) for path in folder.glob("*/*")}
    for path, values in originals.items():
        path.write_bytes(colour_png(257 * values))
    assert_same(LabelledData(folder, ReadOptions()), expected)
    for path, values in originals.items():
        path.write_bytes(colour_png(4 * values))
    with pytest.raises(ExgradError, match="16 bits"):
        LabelledData(folder, ReadOptions())


def test_each_row_shows_its_split_and_copies_across_splits_are_reported(exgrad, tmp_path):
    pixels, labels = stripes(30)
    pixels[25] = pixels[1]
    for row, label in enumerate(labels):
        folder = tmp_path / "data" / ("train" if row < 20 else "test") / str(label)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[row]).save(folder / f"{row}.png")
    assert "more than one split" in exgrad("mislabels", tmp_path / "data", "--out", tmp_path).stdout
    scores = pd.read_csv(tmp_path / "scores.csv").set_index("path")
    pair = scores.loc[["train/1/1.png", "test/1/25.png"]]
    assert pair["split"].tolist() == ["train", "test"] and pair["duplicate_group"].nunique() == 1
    assert pair["duplicate_group"].min() >= 0


def test_label_sets_are_read_from_cells_lists_and_arrays(tmp_path):
    lists = [["0"], ["0", "1"], [], ["1"]] * 5
    table = pd.DataFrame({"x": np.arange(20) / 7, "label": lists})
    marks = np.array([[1, 0], [1, 1], [0, 0], [0, 1]] * 5)
    forms = {
        "a.csv": csv(table.assign(label=[";".join(row) for row in lists])),
        "b.csv": csv(table),
        "a.jsonl": table.to_json(orient="records", lines=True),
        "a.parquet": table.to_parquet(),
        "a.npz": npz(X=table[["x"]].to_numpy(), y=marks),
    }
    for name, content in forms.items():
        assert (read(tmp_path, name, content, task="multilabel").labels.values == marks).all(), name
        try:
            hint = read(tmp_path, name, content).labels.notes[0]
        except ExgradError as error:
            hint = str(error)
        assert "--task multilabel" in hint, name


def test_a_regression_takes_numbers_as_people_write_them(exgrad, tmp_path):
    rng = np.random.default_rng(0)
    size = rng.uniform(1, 9, 80).round(2)
    prices = (1000 * size + rng.normal(0, 100, 80) + 5000 * (np.arange(80) == 7)).round(2)
    table = pd.DataFrame({"size": size, "label": [f"{price} €".replace(".", ",") for price in prices]})
    table.loc[3, "label"] = "#DIV/0!"
    (tmp_path / "a.csv").write_bytes(csv(table, sep=";", decimal=",").encode("cp1252"))
    assert "--task regression" in exgrad("mislabels", tmp_path / "a.csv", "--out", tmp_path).stderr
    assert "R²" in exgrad("mislabels", tmp_path / "a.csv", "--task", "regression", "--out", tmp_path).stdout
    top = pd.read_csv(tmp_path / "scores.csv").iloc[0]
    assert (top["row"], top["line"], top["label"]) == (7, 9, prices[7])
    assert json.loads((tmp_path / "summary.json").read_text())["unlabelled_rows"] == [3]


def test_the_terminal_shows_short_texts(exgrad, tmp_path):
    texts, labels = sentences()
    labels[4] = 1
    texts = [" ".join(text.split()[:4]) for text in texts]
    (tmp_path / "a.csv").write_text(csv(pd.DataFrame({"text": texts, "label": labels})))
    assert texts[4] in exgrad("mislabels", tmp_path / "a.csv", "--out", tmp_path).stdout


def test_probabilities_come_as_an_array_or_a_table(tmp_path):
    chances, rows = np.random.default_rng(0).dirichlet([1, 1], 12), np.arange(1, 12)
    table = pd.DataFrame(chances)
    np.save(tmp_path / "a.npy", chances)
    np.save(tmp_path / "labelled.npy", chances[1:])
    np.savetxt(tmp_path / "a.txt", chances)
    table.to_csv(tmp_path / "index.csv")
    table.to_csv(tmp_path / "bare.csv", index=False, header=False)
    table[1:].to_csv(tmp_path / "labelled.csv", index=False)
    table.to_csv(tmp_path / "german.csv", index=False, sep=";", decimal=",", encoding="utf-16")
    for path in tmp_path.iterdir():
        np.testing.assert_allclose(
            read_probabilities(path, ReadOptions(), rows, 12), chances[1:], err_msg=path.name
        )
    with pytest.raises(ExgradError, match="data has 30 rows"):
        read_probabilities(tmp_path / "a.npy", ReadOptions(), rows, 30)


def test_the_command_takes_probabilities(exgrad, tmp_path):
    _, labels, truth = blobs()
    np.savez(tmp_path / "a.npz", X=np.random.default_rng(0).normal(size=(120, 3)), y=labels)
    np.save(tmp_path / "p.npy", np.eye(3)[truth])
    exgrad("mislabels", tmp_path / "a.npz", "--probabilities", tmp_path / "p.npy", "--out", tmp_path)
    assert sorted(pd.read_csv(tmp_path / "scores.csv")["row"][:3]) == [3, 40, 77]
