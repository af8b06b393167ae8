"""Every differentiable operation of torch's OpInfo database, in each role, against the plain loop.

    python -m tests.sweeps.operations [--only 'nn.functional.*'] [--samples 3]

A result must equal the loop's, or be refused with an ExgradError. The exit status is 1 if any is wrong or crashes.
"""

import argparse
import collections
import itertools
import sys
import traceback
import warnings
from fnmatch import fnmatchcase

import torch
from torch.utils._pytree import tree_leaves, tree_map

import exgrad
from exgrad.graph.graph import forget_topologies
from tests.support import oracle

HALF_PRECISION = "half", "bfloat16", "chalf"  # casts, after which any two orders of summing differ
# Torch's second derivative is no reference here. tests/ops/test_sweep_findings.py has one.
WRONG_IN_TORCH = {"logcumsumexp"}
ROLES = "path", "parameter", "shared"
MOST_ENTRIES, MOST_EXAMPLES, MOST_DENSE_HESSIAN = 400, 5, 12


def is_variable(value):
    return isinstance(value, torch.Tensor) and value.requires_grad and value.layout == torch.strided


def real(tensor):
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def build(operation, sample, role, number):
    """Losses and their parameters. `number` varies which inputs are trained, and which axis the examples have.

    path: each input is data times weights, as a layer's output is. parameter: the inputs are parameters, and the
    examples own slices of the output. shared: the inputs are parameters, and every example uses the whole output.
    """
    torch.manual_seed(number)
    given, parameters = (sample.input, sample.args, sample.kwargs), []
    variables = [value for value in tree_leaves(given) if is_variable(value)]
    trained = variables[-1:] if number % 3 == 1 else variables

    def replace(value):
        if not is_variable(value):
            return value
        if not any(value is variable for variable in trained):
            return value.detach()
        if role == "path":  # zero weights leave the sample's values, which the operation's domain may need
            parameters.append(torch.zeros(2, dtype=torch.float64, requires_grad=True))
            return value.detach() + (torch.randn(*value.shape, 2, dtype=value.dtype) * parameters[-1]).sum(-1)
        parameters.append(real(value.detach()).clone(memory_format=torch.contiguous_format).requires_grad_())
        return torch.view_as_complex(parameters[-1]) if value.is_complex() else parameters[-1]

    first, arguments, keywords = tree_map(replace, given)
    outputs = [real(out) for out in tree_leaves(operation(first, *arguments, **keywords)) if is_variable(out)]
    if role == "shared":
        flat = torch.cat([output.flatten() for output in outputs])
        return (torch.randn(3, len(flat), dtype=flat.dtype) @ flat).sin(), parameters
    output = torch.atleast_1d(outputs[number % len(outputs)])
    rows = (output * torch.randn_like(output)).sin().movedim(number % output.ndim, 0)
    return rows.reshape(len(rows), -1).sum(1), parameters


def looped_products(losses, parameters, vectors):
    """(N, len(vectors), P), with no batching, which torch gets wrong for some operations."""
    products = []
    for row in oracle.flatten(oracle.loop(losses, parameters, create_graph=True)):
        slopes = vectors @ row if row.requires_grad else 0 * vectors @ oracle.flatten(parameters, 0)
        products.append(oracle.flatten(oracle.loop(slopes, parameters)))
    return torch.stack(products)


def gradient_pairs(losses, parameters):
    flat = oracle.flatten(oracle.loop(losses, parameters))

    def ours():
        g = exgrad.gradients(losses, parameters)
        return g.flat(), g.norms(), g.gram(), repeated("flat"), repeated("norms")

    def repeated(quantity):
        forget_topologies()
        for weights in torch.linspace(-2, 3, len(losses), dtype=losses.dtype), torch.ones_like(losses):
            result = getattr(exgrad.gradients(losses * weights, parameters), quantity)()
        return result

    return ours, (flat, flat.norm(dim=1), flat @ flat.T, flat, flat.norm(dim=1))


def hessian_pairs(losses, parameters):
    size = sum(parameter.numel() for parameter in parameters)
    vector, dense = torch.randn(size, dtype=torch.float64), size <= MOST_DENSE_HESSIAN
    products = looped_products(losses, parameters, torch.eye(size).double() if dense else vector[None])

    def ours():
        h = exgrad.hessians(losses, parameters)
        product = oracle.flatten(h.matvec(tuple(oracle.unflatten(vector, parameters).values())))
        return (product, oracle.flatten(h.diagonal())) if dense else (product,)

    return ours, (vector @ products, products.diagonal(dim1=1, dim2=2)) if dense else (products[:, 0],)


def verdict(pairs, losses, parameters, tolerance):
    try:
        ours, expected = pairs(losses, parameters)
    except Exception:
        return "no reference", ""
    if not all(value.isfinite().all() for value in expected):
        return "no reference", ""
    try:
        actual = ours()
    except exgrad.ExgradError as error:
        return "refused", str(error)
    except Exception as error:
        return "crashed", "".join(traceback.format_exception(error, limit=-2))
    errors = [float((a - e).norm() / (e.norm() + 1e-4)) for a, e in zip(actual, expected, strict=True)]
    return (
        ("right", "")
        if all(error < tolerance for error in errors)
        else ("wrong", f"relative errors {errors}")
    )


def small_samples(info, dtype, count):
    samples = []
    for sample in itertools.islice(info.sample_inputs("cpu", dtype, requires_grad=True), 60):
        sizes = [
            value.numel()
            for value in tree_leaves((sample.input, sample.args, sample.kwargs))
            if is_variable(value)
        ]
        if 1 < sum(sizes) <= MOST_ENTRIES:
            samples.append(sample)
    return samples[:: -max(1, len(samples) // count)][:count]  # the later samples tend to be the harder ones


def sweep(info, count):
    """Yields (description, verdict, detail) for one operation."""
    kinds = [gradient_pairs] if info.name in WRONG_IN_TORCH else [gradient_pairs, hessian_pairs]
    for dtype in (torch.float64, torch.complex128):
        if not info.supports_autograd or dtype not in info.supported_backward_dtypes("cpu"):
            continue
        for (number, sample), role in itertools.product(enumerate(small_samples(info, dtype, count)), ROLES):
            try:
                losses, parameters = build(info.op, sample, role, number)
            except Exception:  # this sample has no differentiable output, or not with these inputs
                continue
            for pairs in kinds if len(losses) else ():
                name = (
                    f"{info.full_name} {dtype} {role} sample {number} {pairs.__name__.removesuffix('_pairs')}"
                )
                yield (
                    name,
                    *verdict(
                        pairs,
                        losses if len(losses) <= 2 * MOST_EXAMPLES else losses[:MOST_EXAMPLES],
                        parameters,
                        3e-2 if info.name in HALF_PRECISION else 1e-6,
                    ),
                )


def main():
    from torch.testing._internal.common_methods_invocations import op_db

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns of the operations' names")
    parser.add_argument("--samples", type=int, default=3, help="for each operation and dtype")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    counts, operations = collections.Counter(), set()
    for info in op_db:
        if any(fnmatchcase(info.full_name, pattern) for pattern in options.only):
            for name, outcome, detail in sweep(info, options.samples):
                counts[outcome] += 1
                operations.add(info.full_name)
                if detail:
                    print(f"{outcome}: {name}: {detail[:800]}", flush=True)
    print(f"{len(operations)} operations: {dict(counts)}")
    return bool(counts["wrong"] or counts["crashed"])


if __name__ == "__main__":
    sys.exit(main())
