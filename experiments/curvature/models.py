"""Models that are small enough for exact Hessians, on scikit-learn's digits or on characters."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

from experiments.datasets import digits
from experiments.small_tasks import ALPHABET, CONTEXT, LanguageModel, text

TRAINING_ROWS = 1500


def cnn():
    convolutions = nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()
    head = nn.Flatten(), nn.Linear(512, 48), nn.ReLU(), nn.Linear(48, 10)
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *convolutions, nn.MaxPool2d(2), *head)


class Transformer(nn.Module):
    """Two blocks, with an image's rows as tokens."""

    def __init__(self, width=32):
        super().__init__()
        self.embed, self.head = nn.Linear(8, width), nn.Linear(width, 10)
        self.position = nn.Parameter(torch.randn(8, width) / 10)
        blocks = (
            nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, "gelu", batch_first=True) for _ in "12"
        )
        self.blocks = nn.Sequential(*blocks)

    def forward(self, images):
        return self.head(self.blocks(self.embed(images.view(-1, 8, 8)) + self.position).mean(1))


def smooth_mlp():
    layers = nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 32), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(32, 10))


def smooth_cnn():
    convolutions = nn.Conv2d(1, 8, 3, padding=1), nn.GELU(), nn.Conv2d(8, 16, 3, padding=1), nn.GELU()
    head = nn.Flatten(), nn.Linear(256, 32), nn.Tanh(), nn.Linear(32, 10)
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *convolutions, nn.AvgPool2d(2), *head)


class Decoder(nn.Module):
    """Two causal blocks over characters. With ``tied``, it starts as GPT-2 does, and its head is its embedding."""

    def __init__(self, width=32, tied=False):
        super().__init__()
        self.embed, self.position = nn.Embedding(len(ALPHABET), width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in "12"
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, len(ALPHABET), bias=False)
        if tied:
            self.head.weight = self.embed.weight
            for matrix in (parameter for parameter in self.parameters() if parameter.ndim == 2):
                nn.init.normal_(matrix, std=0.02)

    def forward(self, characters):
        hidden = self.embed(characters) + self.position.weight
        for block in self.blocks:
            hidden = block(hidden, nn.Transformer.generate_square_subsequent_mask(CONTEXT), is_causal=True)
        return self.head(self.norm(hidden))


class LowRank(nn.Module):
    """A frozen linear layer with an adapter of rank 4, whose second factor starts at zero."""

    def __init__(self, frozen):
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, 4, bias=False)
        self.up = nn.Linear(4, frozen.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, inputs):
        return self.frozen(inputs) + self.up(self.down(inputs))


def adapted_decoder():
    model = trained("decoder", 100, examples=0)[0].requires_grad_(False)
    for block in model.blocks:
        block.linear1, block.linear2 = LowRank(block.linear1), LowRank(block.linear2)
    return model


def characters():
    return text()["train"]


MODELS = {
    "CNN": (cnn, digits),
    "smooth MLP": (smooth_mlp, digits),
    "smooth CNN": (smooth_cnn, digits),
    "Transformer": (Transformer, digits),
    "language model": (LanguageModel, characters),
    "decoder": (Decoder, characters),
    "tied decoder": (partial(Decoder, tied=True), characters),
    "decoder with LoRA": (adapted_decoder, characters),
}


def forward(model, inputs, labels):
    logits = model(inputs)
    losses = F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="none")
    return losses.view(len(labels), -1).mean(1), logits


def trained(name, steps, examples):
    """The model after so many steps of Adam, and a batch of which it has seen half."""
    build, load = MODELS[name]
    torch.manual_seed(0)
    model, (inputs, labels) = build(), load()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for rows in torch.randint(TRAINING_ROWS, (steps, 32)):
        optimizer.zero_grad()
        forward(model, inputs[rows], labels[rows])[0].mean().backward()
        optimizer.step()
    rows = slice(TRAINING_ROWS - examples // 2, TRAINING_ROWS + examples // 2)
    return model, inputs[rows], labels[rows]
