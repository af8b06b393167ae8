"""Encoders, on tiny models with random weights that are saved to a folder."""

import sys

import numpy as np
import pytest
import torch
from PIL import Image

from exgrad import ExgradError
from exgrad.data import Ranks
from exgrad.mislabel import MislabelDetector
from exgrad.mislabel.pretrained import Encoder
from tests.mislabel.problems import blobs, sentences, stripes

transformers = pytest.importorskip("transformers")
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def encoder(name, file=None):
    return Encoder(str(name), torch.device("cpu"), Ranks(), progress=False, file=file)


def test_texts_become_the_mean_of_their_tokens_in_row_order(tmp_path):
    texts, labels = sentences(40)
    texts = [" ".join(text.split()[: 4 + row % 4]) for row, text in enumerate(texts)]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(" ".join(texts).split()))]
    tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    model = transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **SIZES)).eval()
    for part in (tokenizer, model):
        part.save_pretrained(tmp_path)
    means = torch.cat([model(**tokenizer(text, return_tensors="pt"))[0].mean(1) for text in texts]).detach()
    np.testing.assert_allclose(
        encoder(tmp_path).embed_texts(texts), means / means.norm(dim=1)[:, None], atol=1e-5
    )
    detector = MislabelDetector(0, checkpoints=2, encoder=str(tmp_path)).fit(texts, labels)
    assert f"Read as text, with {tmp_path}: 'text'." in detector.notes_


@pytest.fixture
def vit(tmp_path):
    model = transformers.ViTModel(transformers.ViTConfig(image_size=12, patch_size=4, **SIZES)).eval()
    model.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(
        '{"image_processor_type": "ViTImageProcessor", "size": {"height": 12, "width": 12}}'
    )
    return model


def test_an_interrupted_embedding_goes_on_where_it_was(vit, tmp_path, monkeypatch):
    monkeypatch.setattr("exgrad.mislabel.pretrained.SAVE_SECONDS", 0)
    (pixels, _), opened = stripes(50), []

    def picture(row):
        opened.append(row)
        if len(opened) == 40:
            raise KeyboardInterrupt
        return Image.fromarray(pixels[row])

    with pytest.raises(KeyboardInterrupt):
        encoder(tmp_path, tmp_path / "cache.npz").embed_pictures(picture, pixels)
    resumed = encoder(tmp_path, tmp_path / "cache.npz").embed_pictures(picture, pixels)
    assert opened[40:] == list(range(32, 50))
    np.testing.assert_array_equal(resumed, encoder(tmp_path).embed_pictures(picture, pixels))


def test_pictures_go_through_the_models_own_preparation(vit, tmp_path):
    pixels, _ = stripes(5)
    means = vit(torch.from_numpy(pixels)[:, None].repeat(1, 3, 1, 1) / 127.5 - 1).pooler_output.detach()
    embedded = encoder(tmp_path).embed_pictures(lambda row: Image.fromarray(pixels[row]), pixels)
    np.testing.assert_allclose(embedded, means / means.norm(dim=1)[:, None], atol=1e-5)


def test_what_cannot_be_embedded_or_loaded_is_named(tmp_path, monkeypatch):
    with pytest.raises(ExgradError, match="neither text nor pictures"):
        MislabelDetector(encoder=str(tmp_path)).fit(*blobs()[:2])
    with pytest.raises(ExgradError, match="could not be loaded as a model for text"):
        encoder(tmp_path).embed_texts(["a"])
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ExgradError, match=r"exgrad\[pretrained\]"):
        encoder("timm/resnet18.a1_in1k").embed_pictures(None, None)
