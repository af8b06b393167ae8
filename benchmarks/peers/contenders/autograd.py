"""Plain PyTorch: the ordinary pass, and loops that run each example alone."""

import copy
from dataclasses import replace

import torch
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

from . import Call, reductions

PROBES = 16


def direction(model):
    """The vector that every contender multiplies by a Hessian."""
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(p.shape, generator=generator).to(p) for name, p in model.named_parameters()}


def plain(work):
    parameters = list(work.model.parameters())

    def run():
        work.losses().mean().backward()
        for parameter in parameters:
            parameter.grad = None

    return Call(run)


def loop(work, quantity):
    parameters, count = dict(work.model.named_parameters()), len(work.inputs)

    examples = list(work.examples())

    def each_gradient():
        for inputs, targets in examples:
            yield torch.autograd.grad(work.loss(work.model(inputs), targets).sum(), list(parameters.values()))

    def norms():
        squares = [
            sum(part.flatten().dot(part.flatten()) for part in gradient) for gradient in each_gradient()
        ]
        return torch.stack(squares).sqrt()

    def second_moment():
        totals = {name: torch.zeros_like(p) for name, p in parameters.items()}
        for gradient in each_gradient():
            for total, part in zip(totals.values(), gradient, strict=True):
                total.addcmul_(part, part, value=1 / count)
        return totals

    def stack():
        stacks = {name: p.new_empty(count, *p.shape) for name, p in parameters.items()}
        for row, gradient in enumerate(each_gradient()):
            for stacked, part in zip(stacks.values(), gradient, strict=True):
                stacked[row] = part
        return stacks

    runs = {"norms": norms, "second_moment": second_moment, "stack": stack}
    return Call({**runs, "gram": lambda: reductions.gram(stack())}[quantity])


def gauss_newton_norms(work):
    """For cross-entropy. With H_i = U Uᵀ and U of C columns, ‖H_i‖ is the norm of the C x C matrix UᵀU."""
    parameters = dict(work.model.named_parameters())

    def norm(inputs):
        logits = work.model(inputs)[0]
        p = logits.detach().softmax(0)
        root = torch.diag(p.sqrt()) - torch.outer(p.sqrt(), p)  # rootᵀ root = diag(p) − p pᵀ
        columns = torch.autograd.grad(logits, list(parameters.values()), root, is_grads_batched=True)
        return reductions.gram(dict(zip(parameters, columns, strict=True))).norm()

    return Call(lambda: torch.stack([norm(inputs) for inputs, _ in work.examples()]))


def matvec(work):
    parameters, vector = dict(work.model.named_parameters()), direction(work.model)

    def run():
        stacks = {name: p.new_empty(len(work.inputs), *p.shape) for name, p in parameters.items()}
        for row, (inputs, targets) in enumerate(work.examples()):
            loss = work.loss(work.model(inputs), targets).sum()
            gradient = torch.autograd.grad(loss, list(parameters.values()), create_graph=True)
            product = torch.autograd.grad(gradient, list(parameters.values()), list(vector.values()))
            for stacked, part in zip(stacks.values(), product, strict=True):
                stacked[row] = part
        return stacks

    return Call(run)


def hessian_norms(work):
    """Hutchinson's plain estimate, with each example's probes in one batched pass."""
    parameters = list(work.model.parameters())
    probes = [torch.randn(PROBES, *p.shape).sign().to(p) for p in parameters]

    def norm(inputs, targets):
        with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have no second derivative
            loss = work.loss(work.model(inputs), targets).sum()
        gradient = torch.autograd.grad(loss, parameters, create_graph=True)
        products = torch.autograd.grad(gradient, parameters, probes, is_grads_batched=True)
        return (sum(part.square().sum() for part in products) / PROBES).sqrt()

    return Call(lambda: torch.stack([norm(*example) for example in work.examples()]))


def functional_hvp(work):
    vector = direction(work.model)
    point = tuple(p.detach() for p in work.model.parameters())

    def mean_loss(*values):
        outputs = functional_call(work.model, dict(zip(vector, values, strict=True)), work.inputs)
        return work.loss(outputs, work.targets).mean()

    return Call(
        lambda: torch.autograd.functional.hvp(mean_loss, point, tuple(vector.values()))[1],
        read=lambda product: dict(zip(vector, product, strict=True)),
    )


def adagrad_step(work):
    work = replace(work, model=copy.deepcopy(work.model))
    optimizer = torch.optim.Adagrad(work.model.parameters(), lr=1e-6)

    def run():
        work.losses().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return Call(run)


def dense_norm(work):
    a, b = work.inputs, work.targets

    def run():
        tensor = torch.einsum("ni,nj,mk,ml->kilj", a, a, b, b)
        return reductions.norms({"": tensor}).norm()  # a single float32 sum of 80⁴ squares is off by 0.5%

    return Call(run)


def kronecker_norm(work):
    """The closed form ‖AᵀA‖ ‖BᵀB‖."""
    a, b = work.inputs, work.targets
    return Call(lambda: (a.T @ a).norm() * (b.T @ b).norm())
