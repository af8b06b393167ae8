"""Random tensor programs, compared with the plain loop.

    python -m tests.support.programs --seeds 0 5000

prints each failing seed with its program. While a program is written, a tensor of example numbers follows
every value, so that it can be kept free of mixing however its axes are shuffled.
"""

import argparse
import math
import random
import sys
import traceback

import torch
import torch.nn.functional as F

import exgrad
from tests.support import oracle, routing
from tests.support.checks import any_speed, check_each_quantity_afresh, check_gradients, noise, warm_caches
from tests.support.owners import check_owners

MAX_ELEMENTS = 200
FIRST_ROUTING_SEED = 10_000  # from here on, programs also send their rows about by index


class Program:
    """Source lines, run as they are written. `self.h` names the newest value."""

    def __init__(self, seed, device="cpu", differentiable_input=False):
        self.random, self.device = random.Random(seed), device
        self.generator = torch.Generator().manual_seed(seed)
        self.n = self.random.choice([1, 2, 2, 3, 3, 3, 4, 5])
        self.sizes = [self.n] * 4 + [1, 2] if self.chance(0.5) else [1, 2, 3, 4]
        self.mixing = self.chance(0.4)
        self.may_be_slow = self.mixing
        self.lines, self.parameters, self.owners = [], {}, {}
        self.scope = {"torch": torch, "F": F, "randn": self.randn, "tensor": self.tensor, **routing.SCOPE}

        shape = [self.size() for _ in range(self.random.randint(1, 2))]
        axis = self.random.randint(0, len(shape))
        owner = torch.arange(self.n).view(-1, *[1] * len(shape)).expand(-1, *shape).movedim(0, axis)
        self.emit(f"randn{tuple(owner.shape)}" + ".requires_grad_()" * differentiable_input, owner)
        self.broadcast() if self.chance(0.5) else self.linear()
        for _ in range(self.random.randint(2, 9)):
            if self.owner.numel() < MAX_ELEMENTS:
                self.random.choice(STEPS + routing.STEPS * (seed >= FIRST_ROUTING_SEED))(self)
        self.finish()

    def __str__(self):
        return "\n".join(self.lines)

    def randn(self, *shape):
        return torch.randn(shape, dtype=torch.float64, generator=self.generator).to(self.device)

    def tensor(self, values):
        return torch.tensor(values, device=self.device)

    def chance(self, probability):
        return self.random.random() < probability

    def size(self):
        return self.random.choice(self.sizes)

    @property
    def owner(self):
        return self.owners[self.h]

    @property
    def shape(self):
        return tuple(self.owner.shape)

    def run(self, line):
        self.lines.append(line)
        exec(line, self.scope)

    def emit(self, expression, owner=None):
        owner, name = self.owner if owner is None else owner, f"h{len(self.owners)}"
        self.run(f"{name} = {expression}")
        assert self.scope[name].shape == owner.shape, str(self)
        self.h, self.owners[name] = name, owner

    def move(self, template):
        """Rearrange the newest value and its owners alike."""
        self.emit(
            template.format(self.h), eval(template.format("owner"), {"torch": torch, "owner": self.owner})
        )

    def is_free(self, axis):
        """Whether entries along this axis may be combined."""
        return self.mixing or bool((self.owner == self.owner.narrow(axis, 0, 1)).all())

    def axis(self):
        return self.random.randrange(len(self.shape))

    def free_axis(self):
        """An axis whose entries may be combined; a new one if there is none."""
        if not any(map(self.is_free, range(len(self.shape)))):
            self.move("{}.unsqueeze(-1)")
        return self.random.choice([axis for axis in range(len(self.shape)) if self.is_free(axis)])

    def free_last_axis(self):
        axis = self.free_axis()
        if axis != len(self.shape) - 1:
            self.move(f"{{}}.transpose({axis}, -1)")

    def resized(self, axis, size):
        return self.owner.narrow(axis, 0, 1).repeat_interleave(size, axis)

    def parameter(self, *shape):
        """A parameter of this shape: often one that is already in use, as it is or reshaped."""
        same = [name for name, p in self.parameters.items() if p.numel() == math.prod(shape)]
        if same and self.chance(0.6):
            name = self.random.choice(same)
            return name if self.parameters[name].shape == shape else f"{name}.view({shape})"
        name = f"p{len(self.parameters)}"
        self.run(f"{name} = (0.7 * randn({', '.join(map(str, shape))})).requires_grad_()")
        self.parameters[name] = self.scope[name]
        return name

    def weight(self, *shape):
        """An expression of this shape that is the same for every example."""
        if not shape or self.chance(0.55):
            return self.parameter(*shape)
        first, rest = shape[0], shape[1:]
        return self.random.choice(
            [
                lambda: f"{self.parameter(*shape[::-1])}.permute({tuple(range(len(shape)))[::-1]})",
                lambda: f"{self.parameter(first + 1, *rest)}[1:]",
                lambda: f"{self.parameter(2, *shape)}[1]",
                lambda: f"{self.parameter(2, *shape)}.sum(0)",
                lambda: f"{self.parameter(1, *rest)}.expand({shape})",
                lambda: f"{self.parameter(2, *rest)}[{self.indices(2, first)}]",
                lambda: f"torch.cat([{self.parameter(1, *rest)}, {self.parameter(*shape)}])[:-1]",
                lambda: f"{self.weight(*shape)}.tanh()",
                lambda: f"({self.weight(*shape)} * {self.parameter(*shape)})",
                lambda: f"({self.parameter(*shape)} @ {self.parameter(shape[-1], shape[-1])})",
            ]
        )()

    def indices(self, high, *shape):
        return torch.randint(high, shape, generator=self.generator).tolist()

    def transpose(self):
        order = self.random.sample(range(len(self.shape)), len(self.shape))
        self.move(f"{{}}.permute({tuple(order)})" + self.random.choice(["", ".contiguous()"]))

    def reshape(self):
        shape = list(self.shape)
        if self.chance(0.4):
            self.random.shuffle(shape)
        elif len(shape) > 1 and self.chance(0.6):
            axis = self.random.randrange(len(shape) - 1)
            shape[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
        elif len(shape) < 4:
            axis = self.axis()
            factor = self.random.choice([f for f in range(1, shape[axis] + 1) if shape[axis] % f == 0])
            shape[axis : axis + 1] = [factor, shape[axis] // factor]
        self.move(f"{{}}.reshape({tuple(shape)})")

    def reorder(self):
        axis = self.axis()
        order = self.random.sample(range(self.shape[axis]), self.shape[axis])
        choices = [f"{{}}.flip({axis})", f"{{}}.roll(1, {axis})", f"{{}}[{':, ' * axis}{order}]"]
        self.move(self.random.choice([*choices, f"torch.cat({{}}.chunk(2, {axis})[::-1], {axis})"]))

    def index(self):
        axis = self.free_axis()
        size = self.shape[axis]
        choices = ["::2", f"{size // 2}:", self.indices(size, self.size())]
        choices += [self.random.randrange(size)] * (len(self.shape) > 1)
        self.move(f"{{}}[{':, ' * axis}{self.random.choice(choices)}]")

    def duplicate(self):
        axis = self.axis()
        repeats = tuple(1 + (other == axis) for other in range(len(self.shape)))
        choices = [f"{{}}.repeat({repeats})", f"{{}}.repeat_interleave(2, {axis})"]
        self.move(self.random.choice(choices + [f"{{}}.expand({(2, *self.shape)})"] * (len(self.shape) < 4)))

    def concatenate(self):
        axis = self.axis()
        if self.is_free(axis) and self.chance(0.4):
            slot = tuple(self.resized(axis, 1).shape)
            token = f"{self.weight(*self.broadcastable(slot))}.expand({slot})"
            self.emit(
                f"torch.cat([{token}, {self.h}], {axis})",
                torch.cat([self.resized(axis, 1), self.owner], axis),
            )
            return
        other = self.random.choice([name for name, owner in self.owners.items() if owner.shape == self.shape])
        self.emit(
            f"torch.cat([{self.h}, {other}.sin()], {axis})", torch.cat([self.owner, self.owners[other]], axis)
        )

    def reduce(self):
        axis = self.free_axis()
        keep = len(self.shape) == 1 or self.chance(0.4)
        owner = self.resized(axis, 1) if keep else self.owner.select(axis, 0)
        self.emit(
            f"{self.h}.{self.random.choice(['sum', 'mean', 'logsumexp', 'amax'])}({axis}, {keep})", owner
        )

    def along_an_axis(self):
        axis = self.free_axis()
        choices = [f"{{}}.{name}({axis})" for name in ("softmax", "log_softmax", "cumsum")]
        self.emit(self.random.choice([*choices, f"{{0}} - 0.5 * {{0}}.mean({axis}, True)"]).format(self.h))

    def activation(self):
        self.emit(
            self.random.choice(["{}.tanh()", "{}.sin()", "F.leaky_relu({}, 0.3)", "F.gelu({})"]).format(
                self.h
            )
        )

    def broadcastable(self, shape):
        kept = [size if self.is_free(axis) and self.chance(0.7) else 1 for axis, size in enumerate(shape)]
        return kept[self.random.randint(0, len(kept)) if self.chance(0.5) else 0 :]

    def broadcast(self):
        template = self.random.choice(["{0} + {1}", "{1} - {0}", "{0} * {1}", "{0} / (2 + {1}.sin())"])
        self.emit(template.format(self.h, self.weight(*self.broadcastable(self.shape))))

    def combine(self):
        """A residual connection or a gate, with any earlier value that fits."""
        fits = [
            name
            for name, owner in self.owners.items()
            if owner.ndim <= len(self.shape)
            and all(
                size in (1, mine) for size, mine in zip(owner.shape[::-1], self.shape[::-1], strict=False)
            )
            and (self.mixing or (owner == self.owner).all())
        ]
        self.emit(self.random.choice(["{} + {}", "{} * {}.cos()"]).format(self.h, self.random.choice(fits)))

    def linear(self):
        self.free_last_axis()
        inputs, outputs, h = self.shape[-1], self.size(), self.h
        choices = [
            lambda: f"{h} @ {self.weight(inputs, outputs)}",
            lambda: f"F.linear({h}, {self.weight(outputs, inputs)}, {self.weight(outputs)})",
            lambda: f"torch.einsum('oi,...i->...o', {self.weight(outputs, inputs)}, {h})",
            lambda: f"({h} @ {self.weight(inputs)})[..., None] * randn({outputs})",
        ]
        if len(self.shape) > 1:
            choices.append(lambda: f"({self.weight(outputs, inputs)} @ {h}.mT).mT")
        if len(self.shape) > 2:
            choices.append(lambda: f"{h} @ {self.weight(self.shape[-3], inputs, outputs)}")
        self.emit(self.random.choice(choices)(), self.resized(-1, outputs))

    def attend(self):
        if len(self.shape) > 1 and self.is_free(-1) and self.is_free(-2):
            self.emit(f"({self.h}.tanh() @ {self.h}.mT).softmax(-1) @ {self.h}")

    def convolve(self):
        if len(self.shape) == 3 and self.is_free(1) and self.is_free(2):
            channels = self.size()
            kernel = self.weight(channels, self.shape[1], 3)
            self.emit(
                f"F.conv1d({self.h}, {kernel}, {self.weight(channels)}, padding=1)", self.resized(1, channels)
            )

    def normalize(self):
        self.free_last_axis()
        size = self.shape[-1]
        self.emit(f"F.layer_norm({self.h}, ({size},), {self.weight(size)}, {self.weight(size)}, 0.1)")

    def look_up(self):
        self.free_last_axis()
        words = self.size()
        ids, table = f"tensor({self.indices(words, *self.shape[:-1])})", self.weight(words, self.shape[-1])
        self.emit(f"{self.h} + " + self.random.choice([f"F.embedding({ids}, {table})", f"{table}[{ids}]"]))

    def in_place(self):
        axis = self.free_axis()
        self.emit(f"{self.h}.clone()")
        view = self.random.choice(["{}", "{}[:]", "{}[::2]", "{}[..., :1]"]).format(self.h)
        change = self.random.choice([".tanh_()", ".mul_(2)", f".cumsum_({axis})", ".add_({})", ".mul_({})"])
        if "{}" in change:
            change, self.may_be_slow = change.format(self.weight()), True
        self.run(view + change)

    def finish(self):
        self.emit(f"({self.h} + randn({', '.join(map(str, self.shape))})).sin()")
        for axis, size in enumerate(self.shape):
            if size == self.n and (self.mixing or (self.owner.movedim(axis, -1) == torch.arange(size)).all()):
                self.run(f"losses = {self.h}.movedim({axis}, 0).reshape({size}, -1).sum(1)")
                break
        else:
            owners = f"tensor({self.owner.flatten().tolist()})"
            self.run(f"losses = randn({self.n}).index_add(0, {owners}, {self.h}.flatten())")
        self.run("losses = losses + 0.1 * losses.square()")
        self.losses = self.scope["losses"]


STEPS = [
    *[Program.linear] * 3,
    *[Program.transpose, Program.reshape, Program.broadcast, Program.combine, Program.activation] * 2,
    *(Program.reorder, Program.index, Program.duplicate, Program.concatenate, Program.reduce),
    *(Program.along_an_axis, Program.attend, Program.convolve, Program.normalize, Program.look_up),
    Program.in_place,
]


def check_first_order(program):
    with any_speed():
        g = exgrad.gradients(program.losses, program.parameters)
    expected = oracle.loop(program.losses, program.parameters)
    check_gradients(g, expected, program.parameters, 1e-9, scale=1e-3)
    rows = [program.n - 1, 0, program.n - 1]
    oracle.assert_close(g[rows].norms(), oracle.flatten(expected)[rows].norm(dim=1), 1e-9, "some rows", 1e-3)
    assert program.may_be_slow or not g.slow_parameters, f"right, but slow for {g.slow_parameters}"
    if program.n > 1:
        check_owners(program.losses, program.parameters.values())


def check_cached_plans(program):
    losses, parameters = program.losses, program.parameters
    with any_speed():
        warm_caches(losses * noise(losses, *losses.shape, seed=1), parameters)
        check_each_quantity_afresh(
            losses * noise(losses, *losses.shape, seed=2), parameters, 1e-9, scale=1e-3
        )


def check_hessian_diagonals(program):
    expected = oracle.hessians(program.losses, program.parameters).diagonal(dim1=1, dim2=2)
    with any_speed():
        actual = exgrad.hessians(program.losses, program.parameters).diagonal()
    oracle.assert_close(actual, oracle.unflatten(expected, program.parameters), 1e-8, "diagonal", scale=1e-3)


def failure(seed, check, device="cpu"):
    """A report with the seed, the program and the error; None if all is well."""
    program = Program(seed, device)
    try:
        check(program)
    except Exception:
        return f"# seed {seed}, {check.__name__}\n{program}\n{traceback.format_exc(limit=-3)}"
    return None


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 1000), metavar=("FIRST", "END"))
    parser.add_argument("--first-order-only", action="store_true")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    checks = [check_first_order, check_cached_plans] + [check_hessian_diagonals] * (
        not options.first_order_only
    )
    seeds, failed = range(*options.seeds), []
    for seed in seeds:
        if report := next(filter(None, (failure(seed, check, options.device) for check in checks)), None):
            failed.append(seed)
            print(report, flush=True)
    print(f"{len(failed)} of {len(seeds)} programs failed: {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
