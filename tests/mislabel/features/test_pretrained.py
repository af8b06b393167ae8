"""Encoders, on tiny models with random weights that are saved to a folder."""

import json
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from exgrad import ExgradError
from exgrad.data import Ranks
from exgrad.mislabel import MislabelDetector
from exgrad.mislabel.features.pretrained import Encoder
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
    monkeypatch.setattr("exgrad.mislabel.features.pretrained.SAVE_SECONDS", 0)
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
    with pytest.raises(ExgradError, match="could not be used as a model for text"):
        encoder(tmp_path).embed_texts(["a"])
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ExgradError, match=r"pip install timm"):
        encoder("timm/resnet18.a1_in1k").embed_pictures(None, None)


def test_a_classifiers_checkpoint_is_read_at_its_class_token(vit, tmp_path):
    model = transformers.ViTForImageClassification(vit.config).eval()
    model.save_pretrained(tmp_path)
    pixels, _ = stripes(3)
    first = model.vit(torch.from_numpy(pixels)[:, None].repeat(1, 3, 1, 1) / 127.5 - 1)[0][:, 0].detach()
    embedded = encoder(tmp_path).embed_pictures(lambda row: Image.fromarray(pixels[row]), pixels)
    np.testing.assert_allclose(embedded, torch.nn.functional.normalize(first), atol=1e-5)


WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "query", ":"]
TEXTS = ["a b a b b", "b", "a b"]


def saved(model, folder):
    tokenizer = transformers.BertTokenizer(vocab={w: n for n, w in enumerate(WORDS)}, padding_side="left")
    for part in (tokenizer, model.eval()):
        part.save_pretrained(folder)
    return lambda text: model(input_ids=tokenizer(text, return_tensors="pt")["input_ids"])[0][0].detach()


RECIPES = {
    "class token": ("m", {"pooling_mode": "cls"}, None, "", lambda states: states[0]),
    "prompt by name": ("e5-small-v2", {}, None, "query: ", lambda states: states.mean(0)),
    "prompt left out": (
        "m",
        {"include_prompt": False},
        {"query": "a ", "Classification": "query "},
        "query ",
        lambda states: states[2:].mean(0),
    ),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_text_in_a_batch_is_embedded_as_its_models_makers_would_alone(recipe, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    name, pooling, prompts, prompt, pool = RECIPES[recipe]
    states = saved(transformers.BertModel(transformers.BertConfig(vocab_size=9, **SIZES)), tmp_path / "bert")
    modules = [Transformer(str(tmp_path / "bert")), Pooling(16, **pooling)]
    SentenceTransformer(modules=modules, prompts=prompts).save(str(tmp_path / name), create_model_card=False)
    expected = torch.nn.functional.normalize(torch.stack([pool(states(prompt + text)) for text in TEXTS]))
    np.testing.assert_allclose(encoder(tmp_path / name).embed_texts(TEXTS), expected, atol=1e-5)


@pytest.mark.parametrize("family", ["few positions", "T5's encoder"])
def test_a_tokenizer_without_a_limit_and_half_a_model_work(family, tmp_path):
    if family == "few positions":
        model = transformers.BertModel(
            transformers.BertConfig(vocab_size=9, max_position_embeddings=8, **SIZES)
        )
    else:
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        model = transformers.T5EncoderModel(transformers.T5Config(vocab_size=9, **sizes))
    expected = saved(model, tmp_path)("a b").mean(0)
    found = encoder(tmp_path).embed_texts(["a b", "b " * 300])
    np.testing.assert_allclose(found[0], expected / expected.norm(), atol=1e-5)


@pytest.mark.parametrize("whole", [True, False])
def test_clip_embeds_texts_of_any_length_with_or_without_its_half_for_pictures(whole, tmp_path):
    words = ["<|startoftext|>", "a</w>", "b</w>", "unused", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer(vocab={word: at for at, word in enumerate(words)}, merges=[])
    sizes = SIZES | {"vocab_size": 5, "bos_token_id": 0, "eos_token_id": 4, "pad_token_id": 4}
    config = transformers.CLIPConfig(text_config=sizes, vision_config=SIZES | {"image_size": 32})
    tokens = [tokenizer(text, return_tensors="pt") for text in TEXTS]
    if whole:
        model = transformers.CLIPModel(config).eval()
        transformers.CLIPProcessor(transformers.CLIPImageProcessor(), tokenizer).save_pretrained(tmp_path)
        expected = torch.cat([model.get_text_features(**one).pooler_output for one in tokens])
    else:
        model = transformers.CLIPTextModel(config.text_config).eval()
        tokenizer.save_pretrained(tmp_path)
        expected = torch.cat([model(**one).last_hidden_state.mean(1) for one in tokens])
    model.save_pretrained(tmp_path)
    found = encoder(tmp_path).embed_texts([*TEXTS, "b " * 300])
    np.testing.assert_allclose(found[:3], torch.nn.functional.normalize(expected.detach()), atol=1e-5)


@pytest.mark.parametrize("side", ["DPRContextEncoder", "DPRQuestionEncoder"])
def test_a_model_without_token_states_is_refused(side, tmp_path):
    saved(getattr(transformers, side)(transformers.DPRConfig(vocab_size=9, **SIZES)), tmp_path)
    with pytest.raises(ExgradError, match="could not be used as a model for text"):
        encoder(tmp_path).embed_texts(TEXTS)


def test_a_masked_autoencoder_sees_the_whole_picture(vit, tmp_path):
    transformers.ViTMAEModel(transformers.ViTMAEConfig(image_size=12, patch_size=4, **SIZES)).save_pretrained(
        tmp_path
    )
    pixels, _ = stripes(2)
    embedded = encoder(tmp_path).embed_pictures(lambda row: Image.fromarray(pixels[row // 2]), np.zeros(4))
    assert np.abs(embedded[0] - embedded[1]).max() < 1e-6 < np.abs(embedded[0] - embedded[2]).max()


def test_a_models_own_code_is_neither_run_nor_asked_about(tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    names = {"AutoConfig": "own.Config", "AutoModel": "own.Model", "AutoImageProcessor": "own.Processor"}
    for file in ("config.json", "preprocessor_config.json"):
        (tmp_path / file).write_text(json.dumps({"model_type": "own", "auto_map": names}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ExgradError, match="could not be used"):
        encoder(tmp_path).embed_texts(["a"])
    with pytest.raises(ExgradError, match="could not be used"):
        encoder(tmp_path).embed_pictures(None, None)
    assert not (tmp_path / "ran").exists()
