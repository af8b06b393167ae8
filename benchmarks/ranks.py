"""Bytes that a rank sends per step, and the speed of two processes against one on the same joined batch.

torchrun --nproc-per-node 2 -m benchmarks.ranks [WORKLOAD ...]
"""

import statistics
import time
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import distributed_c10d

from exgrad import optim
from experiments import quick

ROUNDS = quick.either(5, 1)


def mlp():
    return nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))


def cnn():
    blocks = [
        (nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        for before, after in ((3, 32), (32, 64), (64, 128))
    ]
    head = nn.Flatten(), nn.Linear(2048, 256), nn.ReLU(), nn.Linear(256, 10)
    return nn.Sequential(*(layer for block in blocks for layer in block), *head)


WORKLOADS = {
    "MLP-256": (mlp, (256, 784)),
    "CNN-64": (cnn, (64, 3, 32, 32)),
    "MLP-4096": (mlp, (4096, 784)),
    "CNN-512": (cnn, (512, 3, 32, 32)),
}
if quick.ON:
    WORKLOADS = {"linear": (partial(nn.Linear, 8, 10), (4, 8))}
OPTIMIZERS = {
    "ExactAdaGrad": optim.ExactAdaGrad,
    "ExactAdam": optim.ExactAdam,
    "ExactAdam, per_example=False": partial(optim.ExactAdam, per_example=False),
    "FullMatrixAdaGrad, window=256": partial(optim.FullMatrixAdaGrad, window=256),
    "ExactShampoo": partial(optim.ExactShampoo, refresh_every=20),
    "KFAC, sampled": partial(optim.KFAC, fisher="sampled", refresh_every=20),
    "NaturalGradient, sampled": partial(optim.NaturalGradient, fisher="sampled"),
    "NaturalGradient, exact": optim.NaturalGradient,
}


def traffic(take_step):
    """The collectives of one step, and the bytes that this rank puts into them."""
    with (
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduced,
        mock.patch.object(distributed_c10d, "all_gather", wraps=dist.all_gather) as gathered,
    ):
        take_step()
    tensors = [call.args[0] for call in reduced.mock_calls] + [call.args[1] for call in gathered.mock_calls]
    return len(tensors), sum(tensor.nbytes for tensor in tensors)


def step(model, optimizer, inputs, labels):
    optimizer.zero_grad()
    outputs = model(inputs)
    optimizer.backward(nn.functional.cross_entropy(outputs, labels, reduction="none"), outputs)
    optimizer.step()


def trainer(build_model, shape, build_optimizer, group):
    torch.manual_seed(0)
    model, batch = build_model(), (torch.randn(shape), torch.randint(10, shape[:1]))
    if group:
        batch = [tensor.chunk(dist.get_world_size())[dist.get_rank()].clone() for tensor in batch]
    return partial(step, model, build_optimizer(model.parameters(), lr=1e-4, group=group), *batch)


def seconds(take_step, *, threads, alone):
    torch.set_num_threads(threads)
    dist.barrier()
    started = time.perf_counter()
    if not alone or dist.get_rank() == 0:
        take_step()
    return time.perf_counter() - started


def speeds(single, together):
    contenders = [(single, 1, True), (single, 2, True), (together, 1, False)]
    rounds = [
        [seconds(take_step, threads=threads, alone=alone) for take_step, threads, alone in contenders]
        for _ in range(1 + ROUNDS)
    ]
    one, threaded, two = (1e3 * statistics.median(times) for times in zip(*rounds[1:], strict=True))
    return f"{one:.0f} | {two:.0f} | {one / two:.2f} | {threaded:.0f}"


def measure(*problem, timed):
    single, together = trainer(*problem, group=False), trainer(*problem, group=True)
    together()  # the first step also compares the ranks' weights
    collectives, sent = traffic(together)
    return f"{sent / 1e6:.1f} | {collectives} | {speeds(single, together) if timed else 'not timed | | |'}"


def main():
    parser = quick.parser(__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    workloads = parser.parse_args().workloads
    alone = {} if dist.is_torchelastic_launched() else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("gloo", **alone)
    say = partial(print, flush=True) if dist.get_rank() == 0 else lambda line: None
    say("| model | method | MB sent | collectives | 1 process, ms | 2, ms | speed-up | 1 on 2 threads, ms |")
    for workload in workloads:
        build_model, shape = WORKLOADS[workload]
        for name, build_optimizer in OPTIMIZERS.items():
            if shape[0] > 256 and name not in ("ExactAdaGrad", "KFAC, sampled"):
                continue
            # Every rank repeats nearly all of a full-matrix step, which takes seconds at this size.
            row = measure(build_model, shape, build_optimizer, timed=not name.startswith("FullMatrix"))
            say(f"| {workload} | {name} | {row} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
