"""Where pretrained Transformers are sharp: the Hessian's trace by layer and kind of block, and what it costs.

python -m experiments.curvature.pretrained    # Linux only, for the peak memory
"""

import argparse
import json
import re
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import torch

import exgrad
from exgrad import sharpness
from experiments.curvature.diagonals import RUNS
from experiments.curvature.models import forward, trained
from experiments.curvature.pretrained_models import distilgpt2, vit_tiny
from experiments.sharpness.task import IMAGES

PROBES = 16
KINDS = {
    "attention": "attn",
    "MLP": "mlp",
    "norms": "norm|ln_",
    "embedding": "wte|wpe|embed|cls_",
    "head": "",
}


def measured(work):
    """Its result, its CPU seconds, and the rise of the peak resident size in MB."""

    def resident(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6

    Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
    before, start = resident("VmRSS"), time.process_time()
    result = work()
    return {"result": result, "seconds": time.process_time() - start, "MB": resident("VmHWM") - before}


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def plain_pass(model, *batch):
    torch.autograd.grad(forward(model, *batch)[0].mean(), trainable(model))


def by_parameter(model, *batch):
    """The batch's mean traces. The examples' errors are independent."""
    h = exgrad.hessians(forward(model, *batch)[0], model)
    values, errors = h.estimate("trace", probes=PROBES, per_parameter=True)
    return {name: (float(values[name].mean()), float(errors[name].norm()) / len(h)) for name in values}


def hutchinson(model, *batch):
    """The same from v·Hv, in its fastest form: one product with the mean Hessian for each probe."""
    mean, draws = exgrad.hessians(forward(model, *batch)[0], model).mean(), defaultdict(list)
    torch.manual_seed(0)
    for _ in range(PROBES):
        signs = {
            name: torch.randint_like(p, 2) * 2 - 1 for name, p in model.named_parameters() if p.requires_grad
        }
        for name, product in mean.matvec(signs).items():
            draws[name].append((product * signs[name]).sum())
    stacks = {name: torch.stack(values) for name, values in draws.items()}
    return {name: (float(stack.mean()), float(stack.std()) / PROBES**0.5) for name, stack in stacks.items()}


def explained(model, *batch):
    plan = exgrad.hessians(forward(model, *batch)[0], model).explain("trace")
    return f"{plan.passes:,} passes, {plan.bytes / 1e6:.0f} MB, {len(plan.splitlines())} lines"


def top_eigenvalue(model, *batch):
    loss = exgrad.losses.tokens
    return sharpness.top_eigenvalue(model, batch, loss=loss, rtol=0.01, max_bytes=2**30, progress=True)


STUDIES = {
    "distilgpt2": (distilgpt2, [by_parameter, top_eigenvalue]),
    "ViT-tiny": (vit_tiny, [by_parameter, hutchinson, explained]),
    "distilgpt2 with LoRA": (partial(distilgpt2, adapted=True), [by_parameter, hutchinson]),
}


def study(load, works):
    problem = load()
    plain_pass(*problem)
    return {work.__name__: measured(partial(work, *problem)) for work in (plain_pass, *works)}


def report(name, results):
    for work, (result, seconds, memory) in ((key, value.values()) for key, value in results.items()):
        if isinstance(result, dict):
            values, errors = torch.tensor(list(result.values())).T
            result = f"trace {values.sum():.4g}; the parameters' errors have the norm {errors.norm():.3g}"
            result += f", and their traces {values.norm():.3g}"
        passes = seconds / results["plain_pass"]["seconds"]
        print(
            f"| {name} | {work} | {seconds:.1f} s | {passes:.1f} passes | {memory:.0f} MB | {result or ''} |"
        )


def plot(traces):
    figure, axes = plt.subplots(1, len(traces), figsize=(11, 3.8), layout="constrained")
    for ax, (name, by_name) in zip(axes, traces.items(), strict=True):
        blocks = {key: re.search(r"\.(\d+)\.", key) for key in by_name}
        depth = 1 + max(int(found[1]) for found in blocks.values() if found)
        sums = defaultdict(lambda: defaultdict(lambda: torch.zeros(2)))
        for key, pair in by_name.items():
            kind = next(kind for kind, pattern in KINDS.items() if re.search(pattern, key))
            place = int(blocks[key][1]) if blocks[key] else -1 if kind == "embedding" else depth
            sums[kind][place] += torch.tensor(
                pair
            )  # the sum of errors bounds a sum's, however they correlate
        for number, kind in enumerate(KINDS):
            if sums[kind]:
                values, errors = torch.stack(list(sums[kind].values())).T
                places = [place + 0.1 * (number - 1) * (number < 3) for place in sums[kind]]
                ax.errorbar(places, values, 2 * errors, fmt="o", color=f"C{number}", capsize=2, label=kind)
                print(f"{name}, {kind}: {values.sum():.3g} ± {errors.sum():.2g}")
        ax.set_xticks(range(-1, depth + 1), ["in", *range(1, depth + 1), "out"])
        if name == "distilgpt2":  # its embedding stands far above the rest
            ax.set_yscale("symlog", linthresh=500, linscale=3)
            ax.set_yticks(
                [0, 100, 200, 300, 400, 500, 5000, 20000], labels=[0, 100, 200, 300, 400, 500, 5000, 20000]
            )
            ax.set_ylim(-100, 40000)
        ax.set(title=name, xlabel="block", ylabel="trace of the Hessian")
        ax.grid(alpha=0.3)
        ax.legend(fontsize="small", loc="upper center", ncols=3)
    figure.savefig(IMAGES / "curvature-layers.png", dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--quick", action="store_true", help="a small model that needs no download, and no figure"
    )
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.quick:
        report("decoder", study(partial(trained, "decoder", 0, 2), [by_parameter, explained]))
        return
    traces = {}
    for name, (load, works) in STUDIES.items():
        if not (path := RUNS / f"{name}.json").exists():
            RUNS.mkdir(exist_ok=True)
            path.write_text(json.dumps(study(load, works)))
        report(name, results := json.loads(path.read_text()))
        traces[name] = results["by_parameter"]["result"]
    plot({name: traces[name] for name in ("distilgpt2", "ViT-tiny")})


if __name__ == "__main__":
    main()
