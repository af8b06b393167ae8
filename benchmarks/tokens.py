"""What tokens' shares, packed documents and directional derivatives cost on distilgpt2, in plain passes."""

import argparse
import time

import numpy as np
import peft
import torch
import transformers

import exgrad
from exgrad.losses import causal_lm


def language_model(quick, lora):
    if quick:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=24, vocab_size=1000))
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    adapters = peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    return peft.get_peft_model(model, adapters) if lora else model


def races(quick):
    """Yields a name, a model, a function that gives its losses, and what to time on those."""
    model, ids = language_model(quick, lora=False).eval(), torch.randint(1000, (4, 16 if quick else 128))
    direction = {name: torch.randn_like(parameter) for name, parameter in model.named_parameters()}

    def by_token(ids=ids):
        return causal_lm(model(ids).logits, ids, reduction="none").flatten()

    def shares(losses):
        return exgrad.gradients(losses, model, mixing="shares", strict=True).norms()

    yield "norms of the tokens' shares", model, by_token, shares
    yield (
        "directional",
        model,
        lambda: by_token(ids[:, :64]),
        lambda x: exgrad.directional(x, model, direction),
    )

    adapted, packed = language_model(quick, lora=True), ids.view(1, -1)
    lengths = [share * packed.numel() // 32 for share in (2, 7, 3, 5, 1, 6, 4, 4)]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]

    def by_document():
        logits = adapted(packed, position_ids=positions, use_cache=False).logits
        return causal_lm(logits, packed, position_ids=positions)

    def norms(losses):
        return exgrad.gradients(losses, adapted, strict=True).norms()

    yield "norms of packed documents, LoRA", adapted.eval(), by_document, norms
    yield "the same with dropout", adapted.train(), by_document, norms


def seconds(call, losses_of):
    start = time.perf_counter()
    call(losses_of())
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="a tiny model with random weights")
    options = parser.parse_args()
    torch.manual_seed(0)
    for name, model, losses_of, call in races(options.quick):
        ratios = []
        for _ in range(1 + options.rounds):
            model.zero_grad()
            plain = seconds(lambda losses: losses.mean().backward(), losses_of)
            ratios.append(seconds(call, losses_of) / plain)
        print(f"{name:34}{np.median(ratios[1:]):6.2f} passes of {plain:.2f} s", flush=True)


if __name__ == "__main__":
    main()
