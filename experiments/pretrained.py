"""Per-example norms and Gram matrices of pretrained models: do they match the loop, and at what cost?

    pip install -e ".[pretrained]"
    python -m experiments.pretrained [distilgpt2] [distilgpt2-classifier] [resnet-50] [--device cuda]

The models come from the Hugging Face hub and are used as they are. Memory is the most that a call holds
at once, forward pass included and weights left out. The plain step is one forward and backward pass,
with no optimizer state. The exit status is 1 if a result differs from the loop's.
"""

import sys
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from sklearn.datasets import load_sample_images
from torch import nn

import exgrad
from benchmarks.memory import MIB, peak_of
from experiments import quick, texts

TOLERANCE = 1e-3
IGNORED = -100
TEXTS = (
    "The ferry left at dawn.",
    "Nobody in the village could remember who had planted the walnut tree.",
    "Add the flour slowly, and stop stirring as soon as the last dry patch is gone.",
    "A gradient says how a loss changes when each weight moves a little, all the others being held still.",
    "The committee met on Tuesday, argued about the car park for two hours, and agreed to meet on Tuesday.",
    "Snow fell, and fell, and fell, and fell, until the road, the fence and the field were one and the same.",
    "When the survey ship reached the island, its crew found a lighthouse that stood on none of their "
    "charts, with the lamp still turning and a kettle still warm on the stove.",
    "The old observatory stands at the end of a gravel road, an hour above the last farm. In winter the "
    "keeper comes up on skis, clears the dome with a broom, and waits for the mirror to cool to the "
    "temperature of the night. Then she opens the shutter, checks the clock, writes down the wind, and "
    "begins with the faintest star on her list, because it sets first.",
)


@dataclass(frozen=True)
class Case:
    model: nn.Module
    batch: tuple[torch.Tensor, ...]
    losses: Callable  # of the batch, or of some of its rows


def padded_texts(device):
    tokenizer = texts.distilgpt2_tokenizer()
    encoded = tokenizer(list(TEXTS), padding=True, truncation=True, max_length=64, return_tensors="pt")
    return encoded["input_ids"].to(device), encoded["attention_mask"].to(device)


def distilgpt2(device):
    model = texts.distilgpt2()

    def losses(tokens, mask):
        logits = model(tokens, attention_mask=mask).logits
        return exgrad.losses.causal_lm(logits, tokens.masked_fill(mask == 0, IGNORED))

    return Case(model.to(device).eval(), padded_texts(device), losses)


def distilgpt2_classifier(device):
    torch.manual_seed(0)
    model = texts.distilgpt2("AutoModelForSequenceClassification", num_labels=4, pad_token_id=50256)

    def losses(tokens, mask, labels):
        return F.cross_entropy(model(tokens, attention_mask=mask).logits, labels, reduction="none")

    labels = torch.arange(len(TEXTS), device=device) % 4
    return Case(model.to(device).eval(), (*padded_texts(device), labels), losses)


def resnet50(device):
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    photos = [
        rearrange(torch.tensor(photo), "h w rgb -> rgb h w") / 255 for photo in load_sample_images().images
    ]
    crops = [photo[:, y : y + 224, x : x + 224] for photo in photos for y in (0, 200) for x in (100, 300)]
    imagenet = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    mean, deviation = imagenet[..., None, None]
    images = (torch.stack(crops) - mean) / deviation
    labels = torch.randint(
        model.config.num_labels, (len(images),), generator=torch.Generator().manual_seed(0)
    )

    def losses(images, labels):
        return F.cross_entropy(model(images).logits, labels, reduction="none")

    return Case(model.to(device).eval(), (images.to(device), labels.to(device)), losses)


CASES = {"distilgpt2": distilgpt2, "distilgpt2-classifier": distilgpt2_classifier, "resnet-50": resnet50}


def gram_by_loop(case):
    """Each example run alone, and the inner products summed in float64."""
    parameters = list(case.model.parameters())
    examples = zip(*(tensor.split(1) for tensor in case.batch), strict=True)
    gradients = [torch.autograd.grad(case.losses(*example).sum(), parameters) for example in examples]
    gram = 0
    for parts in zip(*gradients, strict=True):
        for pieces in zip(*(part.flatten().split(2**16) for part in parts), strict=True):
            block = torch.stack(pieces).cpu().double()
            gram = gram + block @ block.T
    return gram


def measured(function, device):
    """The result, the peak bytes, and the fewest CPU seconds of three calls."""
    seconds = min(timeit.repeat(function, timer=time.process_time, repeat=3, number=1))
    return *peak_of(function, device, with_numpy=True), seconds


def report(name, device):
    """Print the case's figures, and return whether all results are the loop's."""
    case = CASES[name](device)
    size = sum(parameter.numel() for parameter in case.model.parameters())
    print(f"{name}: {size / 1e6:.0f}M parameters, a batch of shape {tuple(case.batch[0].shape)}")

    def plain_step():
        case.losses(*case.batch).mean().backward()
        case.model.zero_grad()

    def gradients():
        return exgrad.gradients(case.losses(*case.batch), case.model, strict=True)

    _, plain_peak, plain_seconds = measured(plain_step, device)
    print(f"  plain step {plain_peak / MIB:6.0f} MiB, {plain_seconds:.1f} CPU seconds", flush=True)
    gram = gram_by_loop(case)
    norms = gram.diagonal().sqrt()
    quantities = {  # how to compute it, the loop's answer, and the scale of each entry
        "norms()": (lambda: gradients().norms(), norms, norms),
        "gram()": (lambda: gradients().gram(), gram, torch.outer(norms, norms)),
    }
    verdicts = []
    for quantity, (function, expected, scale) in quantities.items():
        result, peak, seconds = measured(function, device)
        error = ((result.cpu() - expected).abs() / scale).max().item()
        verdicts.append(error <= TOLERANCE)
        cost = f"{seconds / plain_seconds:.2f} of its time and {peak / plain_peak:.2f} of its memory"
        print(f"  {quantity:10} {cost}; largest error {error:.0e}", flush=True)
    return all(verdicts)


def main():
    parser = quick.parser(__doc__)
    parser.add_argument(
        "models",
        nargs="*",
        default=quick.either(list(CASES), ["distilgpt2"]),
        help=f"any of {', '.join(CASES)}",
    )
    parser.add_argument("--device", type=torch.device, default="cpu")
    options = parser.parse_args()
    if unknown := set(options.models) - set(CASES):
        parser.error(f"unknown model {', '.join(sorted(unknown))}. Choose from {', '.join(CASES)}.")
    torch.backends.cudnn.allow_tf32 = False  # on a GPU its rounding alone would exceed the tolerance
    verdicts = [report(name, options.device) for name in options.models]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
