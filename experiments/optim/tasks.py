"""The models and data on which optimizers are compared. A task is the first arguments of `compare`."""

import os
import re
from functools import cache, partial
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import exgrad
from experiments import quick
from experiments.datasets import digits, fashion_mnist
from experiments.texts import sentences

CONTEXT = 16
ALPHABET = ' abcdefghijklmnopqrstuvwxyz.,;"()'


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.attend = nn.Linear(width, 3 * width, bias=False)
        self.mix = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, hidden):
        triple = self.attend(_normalized(hidden)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*triple, is_causal=True)
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        return hidden + self.down(self.up(_normalized(hidden)).relu())


class Decoder(nn.Module):
    """Causal pre-norm blocks over characters."""

    def __init__(self, width, depth):
        super().__init__()
        self.embed = nn.Embedding(len(ALPHABET), width)
        self.position = nn.Parameter(torch.randn(CONTEXT, width))
        self.blocks = nn.Sequential(*(Block(width, heads=2) for _ in range(depth)))
        self.head = nn.Linear(width, len(ALPHABET))

    def forward(self, characters):
        return self.head(_normalized(self.blocks(self.embed(characters) + self.position)))


def _normalized(hidden):
    return F.layer_norm(hidden, hidden.shape[-1:])


def glosses():
    """The definitions and examples of the nouns in Princeton's WordNet 3.0, from Debian's wordnet-base."""
    lines = Path(os.environ.get("WORDNET", "/usr/share/wordnet"), "data.noun").read_text().splitlines()
    return list(dict.fromkeys(line.partition(" | ")[2].strip() for line in lines))


def _windows(texts, count):
    """Distinct pieces that do not overlap, each with the character that follows it."""
    prose = re.sub(f"[^{ALPHABET}]+", " ", " ".join(texts).lower())
    pieces = dict.fromkeys(re.findall("." * (CONTEXT + 1), prose))
    codes = torch.tensor([[ALPHABET.index(letter) for letter in piece] for piece in list(pieces)[:count]])
    return codes[:, :-1].clone(), codes[:, 1:].clone()


def text(width, depth, *, corrupt=0.0):
    """A corrupt text is a random string."""
    texts = quick.either(glosses, sentences)()
    generator = torch.Generator().manual_seed(0)
    texts = [texts[at] for at in torch.randperm(len(texts), generator=generator).tolist()]
    inputs, labels = _windows(texts[1000:20_000], 60_000)
    noise = torch.randint(len(ALPHABET), (int(corrupt * len(labels)), CONTEXT + 1), generator=generator)
    inputs[: len(noise)] = noise[:, :-1]
    labels[: len(noise)] = noise[:, 1:]
    return {
        "make_model": partial(Decoder, quick.either(width, 8), depth),
        "train": (inputs, labels),
        "validation": _windows(texts[:1000], quick.either(768, 16)),
        "loss": exgrad.losses.tokens,
    }


def cnn():
    return nn.Sequential(
        nn.Conv2d(1, 8, 4, stride=2),
        nn.ReLU(),
        nn.Conv2d(8, 12, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(192, 10),
    )


@cache
def _pictures():
    if quick.ON:
        inputs, labels = digits()
        return F.interpolate(inputs.view(-1, 1, 8, 8), 14), labels
    inputs, labels = fashion_mnist()
    return F.avg_pool2d((inputs.view(-1, 1, 28, 28) - inputs.mean()) / inputs.std(), 2), labels


def images(*, corrupt=0.0):
    """Fashion-MNIST, pooled to 14x14. A corrupt label is one of the nine wrong ones."""
    inputs, labels = _pictures()
    held_out = quick.either(4000, 16)
    given = labels[held_out:].clone()
    wrong = int(corrupt * len(given))
    given[:wrong] += torch.randint(1, 10, (wrong,), generator=torch.Generator().manual_seed(0))
    return {
        "make_model": cnn,
        "train": (inputs[held_out:], given % 10),
        "validation": (inputs[:held_out], labels[:held_out]),
    }
