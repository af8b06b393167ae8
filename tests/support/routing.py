"""Steps of the random programs that send rows about by index, with indices that repeat and that are missing.

Where a program mixes examples, they also send different examples' rows to one place.
"""

import torch

import exgrad


class Rotate(torch.autograd.Function):
    """An operation that exgrad knows nothing of."""

    @staticmethod
    def forward(ctx, axis, x):
        ctx.axis = axis
        return 2 * x.roll(1, axis)

    @staticmethod
    def backward(ctx, delta):
        return None, 2 * delta.roll(-1, ctx.axis)


def assigned(x, index, values):
    x = x.clone()
    x[index] = values
    return x


exgrad.register_rule(Rotate, twice_differentiable=True)
SCOPE = {"Rotate": Rotate, "assigned": assigned}


def pick(p):
    axis = p.axis()
    index = p.indices(p.shape[axis], p.random.randint(1, p.shape[axis] + 3))
    expression = p.random.choice(
        [f"{p.h}.index_select({axis}, tensor({index}))", f"{p.h}[{':, ' * axis}{index}]"]
    )
    p.emit(expression, p.owner.index_select(axis, torch.tensor(index)))


def pick_entries(p):
    axis, shape = p.axis(), list(p.shape)
    shape[axis] = p.size()
    index = p.indices(p.shape[axis], *shape)
    p.emit(f"{p.h}.gather({axis}, tensor({index}))", p.owner.gather(axis, torch.tensor(index)))


def pick_pairs(p):
    if len(p.shape) > 1:
        size, between = p.size() + 1, ":, " * (len(p.shape) > 2 and p.chance(0.5))
        first, second = p.indices(p.shape[0], size), p.indices(p.shape[1 + bool(between)], size)
        p.move(f"{{}}[{first}, {between}{[index - p.shape[1 + bool(between)] for index in second]}]")


def mask_of(p, rank):
    mask = torch.tensor(p.indices(2, *p.shape[:rank])).bool()
    mask.view(-1)[p.random.randrange(mask.numel())] = True
    return mask


def pick_by_mask(p):
    mask = mask_of(p, p.random.randint(1, len(p.shape)))
    p.emit(f"{p.h}[tensor({mask.tolist()})]", p.owner[mask])


def sort(p):
    axis = p.axis()
    p.emit(f"{p.h} + randn({', '.join(map(str, p.shape))})")  # no ties
    call = p.random.choice([f"sort(dim={axis})", f"topk({(p.shape[axis] + 1) // 2}, {axis})"])
    p.emit(f"{p.h}.{call}[0]", p.owner.gather(axis, eval(f"h.{call}[1]", {"h": p.scope[p.h].cpu()})))


def pool(p):
    """Several rows go to one place, and some places get none."""
    axis = p.axis()
    kinds, index = p.owner.unique(dim=axis, return_inverse=True)
    index = 2 * index + torch.tensor(p.indices(2, len(index)))
    owner = kinds.repeat_interleave(2, axis)
    if p.mixing:
        index = torch.tensor(p.indices(owner.shape[axis], len(index)))
    base, ids = f"randn({', '.join(map(str, owner.shape))})", f"tensor({index.tolist()})"
    wide = f"{ids}.view({[-1 if a == axis else 1 for a in range(len(p.shape))]}).expand({p.shape})"
    choices = [
        f"{base}.index_add({axis}, {ids}, {p.h})",
        f"{base}.scatter_add({axis}, {wide}, {p.h})",
        f"{base}.scatter_add({axis}, {wide}.contiguous(), {p.h})",
        f"{base}.scatter_reduce({axis}, {wide}, {p.h}, 'mean')",
        f"{base}.movedim({axis}, 0).index_put(({ids},), {p.h}.movedim({axis}, 0), True).movedim(0, {axis})",
    ]
    p.emit(p.random.choice(choices), owner)


def replace_some(p):
    size = p.shape[0]
    rows = p.random.sample(range(size), p.random.randint(1, size))
    others = p.random.sample(range(size), len(rows)) if p.mixing else rows
    new, mask = f"{p.h}[{others}].sin()", f"tensor({mask_of(p, 1).tolist()})"
    wide = f"{mask}.view({[-1] + [1] * (len(p.shape) - 1)})"
    choices = [
        f"{p.h}.index_copy(0, tensor({rows}), {new})",
        f"assigned({p.h}, tensor({rows}), {new})",
        f"{p.h}.masked_scatter({wide}, {p.h}[{mask}].sin())",
        f"{p.h}.index_fill(0, tensor({rows}), 0.5)",
    ]
    p.emit(p.random.choice(choices))


def assign_parameter(p):
    rank = p.random.randint(1, len(p.shape))
    where = p.random.choice([f"tensor({mask_of(p, rank).tolist()})", "(" + "0, " * rank + ")"])
    shape = [size if p.is_free(axis) else 1 for axis, size in enumerate(p.shape)][rank:]
    p.emit(f"assigned({p.h}, {where}, {p.weight(*shape)})")
    p.may_be_slow |= "tensor" not in where and not shape


def experts(p):
    """Each row goes through one matrix of a stack."""
    p.free_last_axis()
    width, outputs = p.shape[-1], p.size()
    p.move(f"{{}}.reshape(-1, {width})")
    choice, stack, result = (
        p.indices(3, p.shape[0]),
        p.parameter(3, width, outputs),
        f"randn({p.shape[0]}, {outputs})",
    )
    for expert in range(3):
        rows = f"tensor({[row for row, chosen in enumerate(choice) if chosen == expert]}).long()"
        result += f".index_add(0, {rows}, {p.h}[{rows}] @ {stack}[{expert}])"
    p.emit(result, p.resized(-1, outputs))


def pack(p):
    if len(p.shape) > 1:
        lengths = [1 + length for length in p.indices(p.shape[1], p.shape[0])]
        p.move(f"torch.nn.utils.rnn.pack_padded_sequence({{}}, {lengths}, True, False).data")


def join_with_nothing(p):
    axis = p.axis()
    p.move(f"torch.cat([{{0}}, {{0}}.narrow({axis}, 0, 0)], {axis})")


def one_by_one(p):
    axis = p.axis()
    p.emit(f"torch.stack([part.sin() for part in {p.h}.unbind({axis})], {axis})")


def sum_by_matrix(p):
    """As a graph's adjacency matrix does."""
    if len(p.shape) == 2:
        same = (p.owner[:, None] == p.owner).all(-1) | p.mixing
        edges = f"tensor({(same & torch.tensor(p.indices(2, *same.shape)).bool()).tolist()}).double()"
        p.emit(p.random.choice([f"{edges} @ {p.h}", f"torch.sparse.mm({edges}.to_sparse(), {p.h})"]))


def unknown(p):
    axis = p.axis()
    p.emit(f"Rotate.apply({axis}, {p.h})", p.owner.roll(1, axis))


STEPS = [
    *[pick, pool, replace_some, experts] * 2,
    *(pick_entries, pick_pairs, pick_by_mask, sort, assign_parameter, pack, join_with_nothing, one_by_one),
    *(sum_by_matrix, unknown),
]
