"""The peak memory and the time of per-example work in a decoder's training step, as multiples of the plain step's.

Memory is the rise of the peak resident size over two steps, each kind of step in a process of its own.
Times come from one process, in which the kinds take turns. The step with Opacus needs `pip install opacus`.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import exgrad


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.project, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        heads = self.project(self.norms[0](x)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class Decoder(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.words = nn.Embedding(options.vocabulary, options.width)
        self.places = nn.Embedding(options.tokens, options.width)
        self.blocks = nn.ModuleList([Block(options.width) for _ in range(options.layers)])
        self.norm, self.head = (
            nn.LayerNorm(options.width),
            nn.Linear(options.width, options.vocabulary, False),
        )
        nn.init.normal_(self.words.weight, std=0.02)
        if not options.untied:
            self.head.weight = self.words.weight
        self.checkpointed = not options.no_checkpoints

    def forward(self, ids):
        x = self.words(ids) + self.places(torch.arange(ids.shape[1]).repeat(len(ids), 1))
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return self.head(self.norm(x))


def plain(model, ids):
    exgrad.losses.causal_lm(model(ids), ids).mean().backward()


def kept(model, ids):
    losses = exgrad.losses.causal_lm(model(ids), ids)
    exgrad.gradients(losses, model).norms()
    losses.mean().backward()


def streamed(ask, backward=True):
    def step(model, ids):
        losses = exgrad.losses.causal_lm(model(ids), ids)
        with exgrad.stream(losses, model) as g:
            ask(g, model)
            if backward:
                losses.mean().backward()

    return step


def monitored(model, ids):
    monitor = model.__dict__.setdefault("monitor", exgrad.sharpness.Monitor(model))
    losses = exgrad.losses.causal_lm(model(ids), ids)
    readings = monitor.observe(losses)
    losses.mean().backward()
    model.norm.bias.data += 1e-3  # as after a step
    return dict(readings)


def optimized(kind, backward):
    def step(model, ids):
        if not hasattr(model, "optimizer"):
            model.optimizer = kind(model.parameters())
        backward(model.optimizer, exgrad.losses.causal_lm(model(ids), ids))
        model.optimizer.step()

    return step


def opacus(model, ids):
    from opacus.grad_sample import GradSampleModuleFastGradientClipping

    if not hasattr(model, "wrapper"):
        model.__dict__["wrapper"] = GradSampleModuleFastGradientClipping(model, max_grad_norm=1.0)
    wrapper = model.wrapper
    losses = exgrad.losses.causal_lm(wrapper(ids), ids)
    losses.mean().backward(retain_graph=True)
    model.zero_grad()
    wrapper.disable_hooks()
    (wrapper.get_clipping_coef() * losses).sum().backward()
    wrapper.enable_hooks()


STEPS = {
    "plain": plain,
    "norms": streamed(lambda g, _: g.norms()),
    "second_moment": streamed(lambda g, _: g.second_moment()),
    "gradients": kept,
    "clip": streamed(lambda g, _: g.clip(1.0).sum(), backward=False),
    "clip-by-parameter": streamed(
        lambda g, model: g.clip(dict.fromkeys(dict(model.named_parameters()), 0.1)).sum(), backward=False
    ),
    "monitor": monitored,
    "torch-adam": optimized(torch.optim.Adam, lambda _, losses: losses.mean().backward()),
    "adam-reduce": optimized(exgrad.optim.ExactAdam, lambda adam, losses: adam.reduce(losses).backward()),
    "adam-backward": optimized(exgrad.optim.ExactAdam, exgrad.optim.ExactAdam.backward),
    "opacus": opacus,
}


def prepared(name, options):
    torch.manual_seed(0)
    model, ids = Decoder(options), torch.randint(options.vocabulary, (options.batch, options.tokens))
    if options.fsdp:
        from torch.distributed.fsdp import fully_shard

        for module in (*model.blocks, model):
            fully_shard(module)

    def step(ids=ids):
        model.zero_grad()
        STEPS[name](model, ids)

    step(ids[:2, :8].contiguous())  # so that imports and libraries' own buffers do not count
    model.zero_grad()
    return step


def resident_bytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


def memory_of(name, options):
    step = prepared(name, options)
    exgrad.empty_cache()
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
    before = resident_bytes("VmRSS")
    step(), step()
    return resident_bytes("VmHWM") - before


def seconds_of(names, options):
    steps, seconds = {name: prepared(name, options) for name in names}, {name: [] for name in names}
    for _ in range(1 + options.rounds):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            seconds[name].append(time.perf_counter() - start)
    return {name: times[1:] for name, times in seconds.items()}


def in_own_process(job, options):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"] if options.fsdp else []
    environment = os.environ | ({} if job == "time" else {"MALLOC_MMAP_THRESHOLD_": "65536"})
    command = [sys.executable, *launcher, "-m", __spec__.name, *sys.argv[1:], "--job", job]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(output.splitlines()[-1])


def run_job(names, options):
    if options.fsdp:
        torch.distributed.init_process_group("gloo")
    result = seconds_of(names, options) if options.job == "time" else memory_of(options.job, options)
    if not options.fsdp or torch.distributed.get_rank() == 0:
        print(json.dumps(result), flush=True)
    if options.fsdp:
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("steps", nargs="*", default=["norms"], help=f"some of {', '.join(STEPS)}")
    for name, default in {"layers": 12, "width": 192, "batch": 12, "tokens": 256, "vocabulary": 2000}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--untied", action="store_true", help="give the head its own weight, as Opacus needs")
    parser.add_argument("--no-checkpoints", action="store_true")
    parser.add_argument("--fsdp", action="store_true", help="shard over two gloo ranks, each with this batch")
    parser.add_argument("--only", choices=["memory", "time"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="only time a tiny model")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    names = ["plain", *options.steps]
    if options.quick:
        vars(options).update(layers=1, width=16, tokens=8, vocabulary=50, rounds=1, job="time")
    if options.job:
        return run_job(names, options)
    if options.only != "time":
        memory = {name: in_own_process(name, options) for name in names}
        for name, size in memory.items():
            print(f"memory  {name:18}{size / 2**20:8.0f} MiB {size / memory['plain']:6.2f} steps", flush=True)
    if options.only != "memory":
        seconds = in_own_process("time", options)
        for name, times in seconds.items():
            ratio = np.median(np.divide(times, seconds["plain"]))
            print(f"time    {name:18}{np.median(times):8.2f} s   {ratio:6.2f} steps")


if __name__ == "__main__":
    main()
