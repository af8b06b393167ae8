"""Exports of annotation tools and hubs, written here as those tools' documentation describes them."""

import base64
import io
import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from exgrad import ExgradError
from exgrad.mislabel.corrections.apply import write_corrected_copy
from exgrad.mislabel.files import LabelledData
from exgrad.mislabel.files.data_file import ReadOptions
from tests.mislabel.files.test_readers import csv, read
from tests.mislabel.problems import sentences, stripes

TEXTS = sentences(12)[0]
CLASSES = [["sport"], ["money"]] * 6
SETS = [["sport"], ["money"], ["money", "sport"]] * 4


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def annotation(value, who=1, **more):
    result = [{"from_name": "topic", "to_name": "text", "type": next(iter(value)), "value": value}]
    return {"id": 5, "completed_by": who, "result": result, "was_cancelled": False, "lead_time": 2.5} | more


def tasks(annotations):
    guess = [annotation({"choices": ["weather"]})]
    return json.dumps(
        [
            {"id": row, "data": {"text": text}, "annotations": own, "predictions": guess}
            for row, (text, own) in enumerate(zip(TEXTS, annotations, strict=True))
        ]
    )


def flat(cells):
    """As Label Studio's CSV and JSON-MIN."""
    stamps = [f"2024-03-{row + 1:02}T10:00:00Z" for row in range(12)]
    own = {"annotation_id": range(12), "annotator": [1, 2, 2] * 4, "created_at": stamps, "id": range(12)}
    return pd.DataFrame(own | {"lead_time": np.arange(12) / 7, "text": TEXTS, "label": cells})


def choices(names, dump=lambda value: value):
    return names[0] if len(names) == 1 else dump({"choices": names})


def compact(value):
    return json.dumps(value, separators=(",", ":"))


def with_texts(labels):
    return zip(TEXTS, labels, strict=True)


def prodigy(text, **more):
    return {
        "text": text,
        "_input_hash": len(text),
        "_view_id": "choice",
        "meta": {"score": len(text) / 99},
    } | more


EXPORTS = {
    "studio.json": lambda labels: tasks(
        [
            [annotation({"choices": ["weather"]}, was_cancelled=True), annotation({"choices": names})]
            for names in labels
        ]
    ),
    "taxonomy.json": lambda labels: tasks(
        [[annotation({"taxonomy": [[n] for n in names]})] for names in labels]
    ),
    "studio.csv": lambda labels: csv(flat([choices(names, compact) for names in labels])),
    "studio-spaced.csv": lambda labels: csv(
        flat([choices(names, json.dumps) for names in labels]).rename(columns={"created_at": "history"})
    ),
    "completions.json": lambda labels: tasks(
        [
            [annotation({"choices": ["weather"]}, skipped=True), annotation({"choices": names})]
            for names in labels
        ]
    ).replace('"annotations"', '"completions"'),
    "studio-min.json": lambda labels: json.dumps(
        flat([choices(names) for names in labels]).to_dict("records")
    ),
    "doccano.jsonl": lambda labels: lines(
        {"id": TEXTS.index(t), "text": t, "label": n, "Comments": [t[::-1]]} for t, n in with_texts(labels)
    ),
    "doccano.csv": lambda labels: csv(
        pd.DataFrame({"text": TEXTS, "label": map("#".join, labels), "Comments": "[]"})
    ),
    "spaces.csv": lambda labels: csv(pd.DataFrame({"text": TEXTS, "label": map(" ".join, labels)})),
    "prodigy.jsonl": lambda labels: lines(
        prodigy(t, accept=n, answer="accept") for t, n in with_texts(labels)
    ),
    "review.jsonl": lambda labels: lines(
        prodigy(t, accept=n, answer="accept", sessions=[t[:4]], versions=[{"text": t, "accept": ["sport"]}])
        for t, n in with_texts(labels)
    ),
    "cats.jsonl": lambda labels: lines(
        {"text": t, "label": {name: float(name in n) for name in ("money", "sport")}}
        for t, n in with_texts(labels)
    ),
    "fasttext.train": lambda labels: "".join(
        " ".join([*(f"__label__{name}" for name in names), text]) + "\r\n"
        for text, names in with_texts(labels)
    ),
}


def decide(folder, *decisions):
    (folder / "decisions.csv").write_text("row,label,decision,new_label\n" + "\n".join(decisions))
    return folder / "decisions.csv"


@pytest.mark.parametrize("name", EXPORTS)
@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_an_export_gives_its_labels_and_only_its_text_and_is_corrected_in_its_own_way(name, task, tmp_path):
    labels = CLASSES if task == "classification" else SETS
    data = read(tmp_path, name, EXPORTS[name](labels), task=task)
    marks = np.eye(2, dtype=bool)[data.labels.values] if task == "classification" else data.labels.values
    assert [data.labels.classes[row].tolist() for row in marks] == labels
    data.examples.features(None, 0)
    assert set(data.examples.feature_columns) == {None} and data.examples.texts == TEXTS
    assert len(set(data.examples.copies())) == len(TEXTS)  # also beside columns of lists

    new = [labels[-1], labels[1], labels[1], *labels[3:]]
    made = (f"{row},{';'.join(labels[row])},relabel,{';'.join(new[row])}" for row in (0, 2))
    copy = tmp_path / f"copy-{name}"
    write_corrected_copy(tmp_path / name, ReadOptions(task=task), decide(tmp_path, *made), copy)
    unquoted = copy.read_bytes().decode().replace(',"money"\n', ",money\n")  # a cell keeps its quotes
    assert unquoted == EXPORTS[name](new)


def test_several_annotations_of_a_task_are_votes_and_a_task_without_any_has_no_label(tmp_path):
    own = [
        [annotation({"choices": names}, who) for who in (7, {"email": "a@example.com"})] for names in CLASSES
    ]
    data = read(tmp_path, "a.json", tasks([[], *own[1:]]))
    assert data.labels.votes.names.tolist() == ["7", "a@example.com"] and len(data.labels.votes.items) == 22
    assert data.unlabelled_rows == [0]
    with pytest.raises(ExgradError, match=r"answer 'topic'.*--label"):
        read(tmp_path, "a.json", tasks(own), label="mood")


def test_a_comment_is_no_question_and_a_comparison_is_a_class(tmp_path):
    sides = [annotation({"selected": side}) for side in ["left", "right"] * 6]
    for one in sides:
        one["result"].append({"from_name": "remark", "type": "textarea", "value": {"text": ["hard"]}})
    assert read(tmp_path, "a.json", tasks([[one] for one in sides])).labels.names == ["left", "right"]


@pytest.mark.parametrize("write", [csv, lambda table: table.to_json(orient="records")])
def test_a_task_without_an_annotation_is_no_empty_set_and_a_choice_may_have_a_comma(write, tmp_path):
    table = flat([None, None, "fish, meat", *(choices(names, json.dumps) for names in SETS[3:])])
    table["annotation_id"] = table["annotation_id"].where(table.index > 0)
    data = read(tmp_path, "a.csv" if write is csv else "a.json", write(table), task="multilabel")
    assert data.unlabelled_rows == [0] and data.labels.names == ["fish, meat", "money", "sport"]


def test_most_lines_of_fasttext_may_lack_a_label_but_a_header_makes_a_table(tmp_path):
    labelled = "".join(f"__label__{names[0]} {text} __comment__easy\n" for text, names in with_texts(CLASSES))
    data = read(tmp_path, "a.txt", " not yet, sorry \n" * 20 + labelled, task="multilabel")
    assert data.unlabelled_rows == list(range(20)) and data.examples.shown["text"].tolist() == TEXTS
    table = "label, text\n" + "".join(f"__label__{names[0]}, {text}\n" for text, names in with_texts(CLASSES))
    assert read(tmp_path, "a.txt", table).labels.names == ["__label__money", "__label__sport"]


def test_ratings_are_numbers(tmp_path):
    content = tasks([[annotation({"rating": row % 5 + 1})] for row in range(12)])
    assert read(tmp_path, "a.json", content, task="regression").labels.values[:3].tolist() == [1, 2, 3]


def test_only_accepted_labels_count_unless_the_answer_is_the_label(tmp_path):
    answers = ["reject", "ignore", *["accept"] * 10]
    records = [prodigy(TEXTS[row], label=CLASSES[row][0], answer=answers[row]) for row in range(12)]
    for task in ("classification", "multilabel"):
        assert read(tmp_path, "a.jsonl", lines(records), task=task).unlabelled_rows == [0, 1]
    data = read(tmp_path, "a.jsonl", lines(record | {"label": "SPORT"} for record in records))
    assert data.labels.names == ["accept", "reject"] and data.unlabelled_rows == [1]


def test_an_answer_is_prodigys_only_beside_its_other_keys(tmp_path):
    answers = ["accept", "reject"] * 6
    data = read(tmp_path, "a.jsonl", lines(prodigy(text, answer=one) for text, one in with_texts(answers)))
    assert data.labels.names == ["accept", "reject"]
    other = lines(
        {"text": text, "answer": one, "y": len(one + text) % 2} for text, one in with_texts(answers)
    )
    assert read(tmp_path, "a.jsonl", other, label="y").unlabelled_rows == []
    unanswered = lines({"text": text, "answer": None, "label": one} for text, one in with_texts(answers))
    assert read(tmp_path, "a.jsonl", unanswered).unlabelled_rows == []


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return file.getvalue()


def test_pictures_may_be_embedded_in_json(tmp_path):
    records = [
        {"image": "data:image/png;base64," + base64.b64encode(png(pixels)).decode(), "label": int(label)}
        for pixels, label in zip(*stripes(12), strict=True)
    ]
    assert read(tmp_path, "a.jsonl", lines(records)).examples.cards([0])[0].picture


TAGS = [["O", "B-PER", "I-PER", "O", "O"][: 3 + row % 3] for row in range(12)]
TOKENS = {
    "a.conllu": "1\tHello\n",
    "conll.txt": "-DOCSTART- -X- O\n\n" + "Ann NNP B-PER\nsings VBZ O\n\n" * 12,
    "per-token.csv": "word,label\n" + "Ann,B-PER\nsings,O\n" * 12,
    "named.jsonl": lines({"tokens": tags, "ner_tags": tags} for tags in TAGS),
    "tags.csv": csv(pd.DataFrame({"text": TEXTS, "label": map(" ".join, TAGS)})),
    "numbers.jsonl": lines({"words": tags, "label": [len(tag) for tag in tags]} for tags in TAGS),
    "doccano.jsonl": lines({"text": text, "label": [[0, 4, "PER"]]} for text in TEXTS),
    "prodigy.jsonl": lines(prodigy(text, spans=[{"start": 0, "end": 4}], answer="accept") for text in TEXTS),
    "studio.json": tasks([[annotation({"labels": ["PER"], "start": 0, "end": 4})]] * 12),
    "studio.csv": csv(flat(compact([{"start": 0, "end": 4, "labels": ["PER"]}]))),
}


@pytest.mark.parametrize("name", TOKENS)
def test_labels_of_tokens_are_named_as_such(name, tmp_path):
    for task in ("classification", "multilabel"):
        with pytest.raises(ExgradError, match=r'labels of tokens.*Tracker\(task="tokens"\)'):
            read(tmp_path, name, TOKENS[name], task=task)


@pytest.fixture
def hub(tmp_path):
    pixels, labels = stripes(16)
    for split, rows in {"test": range(4), "train": range(4, 16)}.items():
        (tmp_path / "data" / split).mkdir(parents=True)
        for row in rows:
            (tmp_path / "data" / split / f"{row}.png").write_bytes(png(pixels[row]))
        table = pd.DataFrame({"file_name": [f"{row}.png" for row in rows], "label": labels[list(rows)]})
        (tmp_path / "data" / split / "metadata.csv").write_text(csv(table))
    return tmp_path / "data"


def test_an_image_folder_has_its_metadatas_labels_and_is_corrected_there(hub, tmp_path):
    data = LabelledData(hub, ReadOptions())
    assert data.labels.values.tolist() == [0, 1] * 8 and data.splits == ["test"] * 4 + ["train"] * 12
    write_corrected_copy(hub, ReadOptions(), decide(tmp_path, "1,1,drop,", "4,0,relabel,1"), tmp_path)
    copy = LabelledData(tmp_path / "data.corrected", ReadOptions())
    assert (
        copy.labels.values[:5].tolist() == [0, 0, 1, 1, 1] and copy.paths == data.paths[:1] + data.paths[2:]
    )
    assert not (tmp_path / "data.corrected/test/1.png").exists()


def test_splits_without_labels_are_never_classes(hub):
    (hub / "test/metadata.csv").write_text("file_name,caption\n0.png,stripes\n")
    assert len(LabelledData(hub, ReadOptions()).rows) == 12
    (hub / "train/metadata.csv").unlink()
    with pytest.raises(ExgradError, match="no column 'label'"):
        LabelledData(hub, ReadOptions())
    (hub / "test/metadata.csv").unlink()
    with pytest.raises(ExgradError, match="splits and not classes"):
        LabelledData(hub, ReadOptions())


def test_a_class_label_of_minus_one_is_none_also_in_shards(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    about = {"info": {"features": {"label": {"names": ["sport", "money"], "_type": "ClassLabel"}}}}
    for split, labels in {"test": [-1] * 12, "train": [0, 1] * 6}.items():
        table = arrow.table({"text": TEXTS, "label": labels}, metadata={"huggingface": json.dumps(about)})
        parquet.write_table(table, tmp_path / f"{split}-00000-of-00001.parquet")
    data = LabelledData(tmp_path, ReadOptions())
    assert data.labels.names == ["0", "1"] and data.unlabelled_rows == list(range(12))


@pytest.mark.parametrize(
    "name", ["data/{}-00000-of-00001-9a1f.parquet", "{}.parquet", "default/{}/0000.parquet"]
)
def test_shards_are_one_table_and_are_corrected_where_the_row_lies(name, tmp_path):
    table = pd.DataFrame({"text": TEXTS, "label": [0, 1] * 6})
    for split in ("test", "train"):
        (tmp_path / "hub" / name.format(split)).parent.mkdir(parents=True, exist_ok=True)
        table.to_parquet(tmp_path / "hub" / name.format(split))
    assert LabelledData(tmp_path / "hub", ReadOptions()).splits == ["test"] * 12 + ["train"] * 12
    write_corrected_copy(
        tmp_path / "hub", ReadOptions(), decide(tmp_path, "12,0,relabel,1", "14,0,drop,"), tmp_path
    )
    test, train = (
        pd.read_parquet(tmp_path / "hub.corrected" / name.format(split)) for split in ("test", "train")
    )
    assert test.equals(table) and train["label"].tolist() == [1, 1, 1, *[0, 1] * 4]


def test_the_subsets_of_a_hub_are_not_joined(tmp_path):
    for subset in ("cola", "sst2"):
        (tmp_path / subset).mkdir()
        pd.DataFrame({"text": TEXTS, "label": [0, 1] * 6}).to_parquet(
            tmp_path / subset / "train-00000-of-00001.parquet"
        )
    with pytest.raises(ExgradError, match="several data sets, in 'cola', 'sst2'"):
        LabelledData(tmp_path, ReadOptions())
