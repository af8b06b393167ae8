"""The models and batches. Float32, seeded, and without dropout, so that all contenders must agree."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import families


def cross_entropy(outputs, targets):
    return F.cross_entropy(outputs, targets, reduction="none")


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    inputs: torch.Tensor
    targets: torch.Tensor
    loss: Callable = cross_entropy
    compile_once: bool = False  # for models that take torch.compile a minute per graph

    def losses(self):
        return self.loss(self.model(self.inputs), self.targets)

    @property
    def is_recurrent(self):
        return any(isinstance(module, nn.RNNBase) for module in self.model.modules())

    def examples(self):
        """Each example as a batch of one."""
        return zip(self.inputs.split(1), self.targets.split(1), strict=True)

    def to(self, device):
        inputs, targets = self.inputs.to(device), self.targets.to(device)
        return replace(self, model=self.model.to(device), inputs=inputs, targets=targets)

    def twin(self):
        """The same weights in memory under new modules, so that one contender's hooks slow no other."""
        shared = {id(p): nn.Parameter(p.detach()) for p in self.model.parameters()}
        return replace(self, model=copy.deepcopy(self.model, shared))

    def repeated(self, times):
        return replace(
            self, inputs=torch.cat([self.inputs] * times), targets=torch.cat([self.targets] * times)
        )


def classifier(model, *shape):
    return Workload(model, torch.randn(shape), torch.randint(10, shape[:1]))


def mlp(*widths, batch, activation=nn.ReLU):
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return classifier(nn.Sequential(*layers[:-1]), batch, widths[0])


def trained(name):
    from experiments.curvature import models

    return Workload(*models.trained(name, 400, 64))


def cnn():
    layers = []
    for channels in pairwise((3, 32, 64, 128)):
        layers += [nn.Conv2d(*channels, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(2048, 256), nn.ReLU(), nn.Linear(256, 10))
    return classifier(model, 64, 3, 32, 32)


class Block(nn.Module):
    """Made of `nn.Linear` rather than `nn.MultiheadAttention`, which peers built on hooks cannot see into."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.project(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Mean(nn.Module):
    def __init__(self, *dims):
        super().__init__()
        self.dims = dims

    def forward(self, x):
        return x.mean(self.dims)


def transformer(batch, tokens):
    blocks = [Block(256, heads=4) for _ in range(4)]
    return classifier(
        nn.Sequential(nn.Linear(48, 256), *blocks, Mean(1), nn.Linear(256, 10)), batch, tokens, 48
    )


def normalized_convolution(before, after, size, stride):
    return nn.Sequential(
        nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.GroupNorm(32, after)
    )


class Residual(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.branch = nn.Sequential(
            normalized_convolution(before, after, 3, stride),
            nn.ReLU(),
            normalized_convolution(after, after, 3, 1),
        )
        self.shortcut = nn.Identity() if stride == 1 else normalized_convolution(before, after, 1, stride)

    def forward(self, x):
        return F.relu(self.branch(x) + self.shortcut(x))


def resnet18():
    stem = [normalized_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    blocks = [Residual(*channels) for channels in pairwise((64, 64, 64, 128, 128, 256, 256, 512, 512))]
    return classifier(nn.Sequential(*stem, *blocks, Mean(2, 3), nn.Linear(512, 10)), 16, 3, 64, 64)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(64, 256, batch_first=True)
        self.head = nn.Linear(256, 10)

    def forward(self, x):
        start = x.new_zeros(1, len(x), 256)  # vmap fails on the default state, which it does not batch
        return self.head(self.lstm(x, (start, start))[0][:, -1])


class LanguageModel(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, tokens):
        # By default one row of positions serves the whole batch, which peers built on hooks get wrong.
        positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        mask = torch.full((1, 1, tokens.shape[1], tokens.shape[1]), -torch.inf, device=tokens.device).triu(1)
        return self.network(tokens, position_ids=positions, attention_mask=mask, use_cache=False).logits


def next_token_loss(logits, targets):
    losses = cross_entropy(logits.flatten(0, 1), targets.flatten())
    return losses.view_as(targets).mean(1)


def distilgpt2():
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0
    )
    tokens = torch.randint(network.config.vocab_size, (4, 33))
    return Workload(
        LanguageModel(network).train(), tokens[:, :-1].clone(), tokens[:, 1:].clone(), next_token_loss
    )


def text_classifier(architecture):
    model, tokens = families.decoder(architecture, num_labels=10)
    return Workload(model, tokens, torch.randint(10, tokens.shape[:1]))


def language_model(architecture, **sizes):
    model, tokens = families.decoder(architecture, **sizes)
    return Workload(model, tokens, tokens.roll(-1, 1), next_token_loss)


def bilinear():
    """½‖B X Aᵀ‖², with X as the weight, A as the inputs and B as the targets."""
    a, b = torch.randn(2, 80, 80)
    return Workload(nn.Linear(80, 80, bias=False), a, b, lambda rows, b: (rows @ b.T).square().sum(1) / 2)


MAIN = {
    "mlp": partial(mlp, 784, 512, 512, 10, batch=256),
    "cnn": cnn,
    "transformer": partial(transformer, 32, 32),
}
HESSIAN = {
    "hessian-relu": partial(mlp, 784, 128, 128, 10, batch=128),
    "hessian-tanh": partial(mlp, 784, 128, 128, 10, batch=128, activation=nn.Tanh),
}
FURTHER = {
    "tiny-mlp": partial(mlp, 64, 32, 10, batch=32),
    "lstm": lambda: classifier(Recurrent(), 64, 32, 64),
    "resnet18": resnet18,
    "transformer-512": partial(transformer, 4, 512),
    "distilgpt2": distilgpt2,
}
FAMILIES = {
    "llama": partial(text_classifier, "LlamaForSequenceClassification"),
    "phi-3": partial(language_model, "Phi3ForCausalLM"),
    "mixtral": partial(language_model, "MixtralForCausalLM", num_local_experts=8, num_experts_per_tok=2),
    "swin": lambda: classifier(families.swin(), 16, 3, 112, 112),
    "graphs": lambda: Workload(
        families.MessagePassing(), families.Graphs.random(64), torch.randint(10, (64,))
    ),
}
TRAINED = {"digits-cnn": partial(trained, "CNN"), "digits-transformer": partial(trained, "Transformer")}
WORKLOADS = {**MAIN, **HESSIAN, **TRAINED, **FURTHER, **FAMILIES, "bilinear": bilinear}


def build(name, device):
    torch.manual_seed(0)
    return replace(WORKLOADS[name](), compile_once=name in FURTHER and name != "tiny-mlp").to(device)
