"""Hugging Face architectures from tiny random configurations, otherwise with their default settings."""

import torch
import torch.nn.functional as F

from tests.zoo.registry import case

# Training mode has attention dropout; eval mode takes the fused kernel.
MODES = {"train": {"training": True}, "eval": {"training": False}}
SPECIAL_TOKENS = {"bos_token_id": 1, "eos_token_id": 2}


def create(k, architecture, training, **sizes):
    import transformers  # slow to import, and most cases do without it

    kind = getattr(transformers, architecture)
    model = k.adopt(kind(kind.config_class(**sizes))).train(training)
    model.tie_weights()  # moving to a simulated device makes new parameters
    return model


def encoder_sizes(k):
    return {
        "hidden_size": k.d,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": k.narrow,
    }


def padded_text(k):
    ids = (1 + k.randint(k.wide - 1, k.n, k.t)) * k.valid()
    return {"input_ids": ids, "attention_mask": k.valid().long()}


def token_losses(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels).sum(1)


def language_model(k, model):
    text = padded_text(k)
    logits = model(**text).logits
    return model, token_losses(logits[:, :-1], text["input_ids"].masked_fill(~k.valid(), -100)[:, 1:]), logits


@case(one_pass=True, variants=MODES)
def gpt2(k, training):
    sizes = {"n_embd": k.d, "n_layer": 1, "n_head": 2, "n_inner": k.narrow, "n_positions": k.t}
    return language_model(
        k, create(k, "GPT2LMHeadModel", training, vocab_size=k.wide, **sizes, **SPECIAL_TOKENS)
    )


@case(one_pass=True, true_derivative=False, variants=MODES)
def bert(k, training):
    m = create(
        k, "BertForMaskedLM", training, vocab_size=k.wide, max_position_embeddings=k.t, **encoder_sizes(k)
    )
    logits = m(**padded_text(k)).logits
    labels = k.randint(k.wide, k.n, k.t).masked_fill(~k.valid() | (k.arange(k.t) % 2 == 1), -100)
    return m, token_losses(logits, labels), logits


@case(rounds_to=torch.float32)
def llama(k):
    sizes = {"vocab_size": k.wide, "num_key_value_heads": 1, **encoder_sizes(k), **SPECIAL_TOKENS}
    return language_model(k, create(k, "LlamaForCausalLM", True, **sizes))


@case(rounds_to=torch.float32, variants=MODES)
def t5(k, training):
    sizes = {
        "d_model": k.d,
        "d_kv": 2,
        "d_ff": k.narrow,
        "num_layers": 1,
        "num_heads": 2,
        "vocab_size": k.wide,
    }
    m = create(
        k,
        "T5ForConditionalGeneration",
        training,
        relative_attention_num_buckets=4,
        decoder_start_token_id=0,
        **sizes,
    )
    labels = k.randint(k.wide, k.n, k.c)
    labels[0, -1] = -100
    logits = m(**padded_text(k), labels=labels).logits
    return m, token_losses(logits, labels), logits


@case(one_pass=True)
def vit(k):
    sizes = {"image_size": 4, "patch_size": 2, "num_channels": 1, "num_labels": k.c, **encoder_sizes(k)}
    m = create(k, "ViTForImageClassification", True, **sizes)
    return m, m(k.randn(k.n, 1, 4, 4)).logits
