"""The error of each kind of sketch on the cosines between gradients, on the benchmark's main workloads.

python -m experiments.sketch_error
"""

import torch

import exgrad
from benchmarks.workloads import MAIN, build
from experiments import quick

MAPS, SEEDS = (("rank_one", 1024), ("kronecker", 1024), ("kronecker", 4096)), 5

if __name__ == "__main__":
    quick.parser(__doc__).parse_args()
    for name in quick.either(MAIN, ["tiny-mlp"]):
        work = build(name, "cpu")
        g = exgrad.gradients(work.losses(), work.model)[:32]
        gram, scale, cells = g.gram(), torch.outer(g.norms(), g.norms()), [name]
        for kind, dim in MAPS:
            sketches = torch.stack([g.sketch(dim, seed=seed, kind=kind) for seed in range(SEEDS)])
            cells.append(f"{((sketches @ sketches.mT - gram) / scale).square().mean().sqrt():.3f}")
        print("|", " | ".join(cells), "|")
