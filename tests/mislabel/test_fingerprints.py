import numpy as np
import pandas as pd
import torch
from PIL import Image
from scipy import sparse

from exgrad.mislabel.fingerprints import of_batch, of_inputs, of_rows, of_table

TABLE = pd.DataFrame({"size": [1.1, 2, None], "name": ["é", "b", "c"], "sold": [True, False, True]})


def test_stored_fingerprints_keep_their_meaning():
    assert of_table(TABLE).tolist() == ["ouzqwykdoykp", "dgobftigztqe", "ldyhvsiqemay"]
    assert of_rows([b"\x00", "text", np.arange(3), ["a", 1]]).tolist() == [
        "aspfbozflpnm",
        "kdzgjyfuwgqb",
        "saulsspdynpt",
        "hcwiwogwzlyi",
    ]


def test_a_row_keeps_its_fingerprint_however_the_table_is_saved():
    saved = {"SOLD ": ["TRUE", "false", "True"], " Name": [" e\u0301", "b", "c"], "size": ["1.10", "2.0", ""]}
    saved = pd.DataFrame(saved).assign(**{"Unnamed: 0": [7, 8, 9], "empty": None})
    grown = pd.concat([pd.DataFrame({"size": ["large"], "new": [1]}), TABLE[::-1]])
    assert of_table(saved).tolist() == of_table(TABLE).tolist() == of_table(grown)[:0:-1].tolist()


def test_a_spreadsheets_spelling_of_numbers_and_dates_does_not_count():
    same = [
        [-1.5, "-1,50", "-15e-1"],
        [pd.Timestamp("2024-03-01"), "01.03.2024", "3/1/2024 0:00", "2024-03-01"],
    ]
    other = ["2024-03-02", "2024-03-01T00:00:01", "1,5"]
    names = of_table(pd.DataFrame({"x": [*same[0], *same[1], *other]}, dtype=object))
    assert pd.factorize(names)[0].tolist() == [0, 0, 0, 1, 1, 1, 1, 2, 3, 4]
    assert names[3] == "hokcriykrbou"


def test_other_content_has_another_fingerprint():
    pairs = pd.DataFrame([(a, b) for a in range(-150, 150) for b in range(300)], columns=["a", "b"])
    tables = [pairs, pairs + 1e-6, pairs.rename(columns={"b": "c"}), pairs[["a"]].drop_duplicates()]
    names = np.concatenate([*map(of_table, tables), of_table(pairs, "spam")])
    assert len(set(names)) == len(names)


def test_every_kind_of_input_has_them():
    array = np.float32([[0, 1, 2], [3, 0, 0], [0, 1, 2]])
    pictures = [Image.fromarray(row[None].astype(np.uint8)) for row in array]
    cells = pd.DataFrame({"vector": list(array), "bytes": [row.tobytes() for row in array]})
    for inputs in (
        array,
        array.tolist(),
        torch.tensor(array),
        sparse.coo_matrix(array),
        pictures,
        cells,
        list("aba"),
    ):
        first, second, third = of_inputs(inputs)
        assert first == third != second


def test_padding_does_not_count():
    def batch(tokens):
        return {"input_ids": torch.tensor(tokens), "attention_mask": (torch.tensor(tokens) != 9).long()}

    alone, padded = of_batch(batch([[5, 6]]), 1), of_batch(batch([[9, 5, 6], [4, 5, 6]]), 2)
    assert alone[0] == padded[0] != padded[1]
