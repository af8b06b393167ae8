"""From the stacked gradients that peers return to the other quantities, without copying them."""

import torch


def rows(stack):
    """(N, P) in the order of memory: vmap returns transposed weights, which `flatten` would copy."""
    if not torch.compiler.is_compiling():
        stack = stack.permute(0, *sorted(range(1, stack.ndim), key=stack.stride, reverse=True))
    return stack.reshape(len(stack), -1)


def norms(stacks):
    parts = [torch.linalg.vector_norm(stack, dim=tuple(range(1, stack.ndim))) for stack in stacks.values()]
    return torch.linalg.vector_norm(torch.stack(parts), dim=0)


def mean_square(stack):
    if torch.compiler.is_compiling() or stack[0].numel() < 2**15:
        return stack.square().mean(0)
    total = torch.zeros_like(stack[0])
    for row in stack:  # one read of a large stack, and no second array of its size
        total.addcmul_(row, row)
    return total.div_(len(stack))


def second_moment(stacks):
    return {name: mean_square(stack) for name, stack in stacks.items()}


def gram(stacks):
    return sum(matrix @ matrix.T for matrix in map(rows, stacks.values()))


REDUCTIONS = {"norms": norms, "second_moment": second_moment, "gram": gram, "stack": lambda stacks: stacks}
