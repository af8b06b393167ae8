"""Who computes what, on which workloads, and against which reference."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from benchmarks.memory import MIB
from benchmarks.workloads import FAMILIES, FURTHER, HESSIAN, MAIN, TRAINED

from . import agreement
from .contenders import autograd, functional, hooks, ours, private, xla

FIRST_ORDER = ("norms", "second_moment", "gram", "stack")
REDUCED = FIRST_ORDER[:3]
SCALED = ("norms", "second_moment", "stack")
COMPILED = ("torch.compile", "jax")
MAX_BYTES = 8 * MIB


def is_peer(contender):
    return not contender.startswith(("plain", "exgrad"))


@dataclass(frozen=True)
class Race:
    workloads: Collection[str]
    contenders: dict[str, Callable]
    reference: Callable | None = None  # None where the contenders compute different things
    digest: Callable = agreement.projections
    timed: bool = True


def first_order(quantity):
    contenders = {
        "exgrad": ours.first_order,
        "loop": autograd.loop,
        "torch.func": functional.eager,
        **({"torch.func-chunks": functional.chunked} if quantity in ("norms", "second_moment") else {}),
        "opacus-hooks": partial(hooks.opacus_stack, mode="hooks"),
        "opacus-expanded": partial(hooks.opacus_stack, mode="ew"),
        "backpack": hooks.backpack,
        "torch.compile": functional.compiled,
        "jax": xla.jit_vmap_grad,
    }
    contenders = {name: partial(contender, quantity=quantity) for name, contender in contenders.items()}
    if quantity == "norms":
        contenders["opacus-ghost"] = partial(hooks.opacus_norms, ghost=True)
        contenders["opacus-layerwise"] = partial(hooks.opacus_norms, ghost=False)
    if quantity == "gram":
        contenders["torchjd"] = hooks.torchjd_gram
    return Race([*MAIN, *FURTHER], contenders, contenders["loop"])


def scaling(quantity):
    usual = partial(ours.first_order, quantity=quantity)
    contenders = {
        "exgrad": usual,
        "exgrad-10x": lambda work: usual(work.repeated(10)),
        "plain-10x": lambda work: autograd.plain(work.repeated(10)),
    }
    return Race(MAIN, contenders)


def scratch(quantity):
    contenders = {"exgrad": partial(ours.under_cap, quantity=quantity, max_bytes=MAX_BYTES)}
    return Race(MAIN, contenders, partial(autograd.loop, quantity=quantity), timed=False)


RACES = {
    **{quantity: first_order(quantity) for quantity in FIRST_ORDER},
    "families:norms": Race(
        FAMILIES,
        {
            name: first_order("norms").contenders[name]
            for name in ("exgrad", "loop", "torch.func", "opacus-hooks")
        },
        partial(autograd.loop, quantity="norms"),
    ),
    "private_step": Race(
        MAIN,
        {
            "exgrad": private.exgrad_step,
            "opacus-ghost": partial(private.opacus_step, mode="ghost"),
            "opacus-hooks": partial(private.opacus_step, mode="hooks"),
            "opacus-expanded": partial(private.opacus_step, mode="ew"),
        },
    ),
    "sketch": Race(
        MAIN,
        {
            "exgrad": partial(ours.sketch, dim=4096, kind="kronecker"),
            "exgrad-rank-one": partial(ours.sketch, dim=1024, kind="rank_one"),
        },
    ),
    "hessian_diagonal": Race(
        HESSIAN,
        {"exgrad": ours.hessian_diagonal, "backpack": partial(hooks.backpack, quantity="hessian_diagonal")},
        functional.sampled_hessian_diagonal,
        agreement.sampled_entries,
    ),
    "hessian_norms": Race(TRAINED, {"exgrad": ours.hessian_norms, "loop": autograd.hessian_norms}),
    "gauss_newton_norms": Race(
        HESSIAN,
        {"exgrad": ours.gauss_newton_norms, "loop": autograd.gauss_newton_norms},
        autograd.gauss_newton_norms,
    ),
    "matvec": Race(
        HESSIAN,
        {
            "exgrad": ours.matvec,
            "torch.func-jvp": partial(functional.matvec, mode="forward"),
            "torch.func-vjp": partial(functional.matvec, mode="reverse"),
        },
        autograd.matvec,
    ),
    "mean_matvec": Race(
        [*HESSIAN, "mlp", "cnn"],
        {"exgrad": ours.mean_matvec, "hvp": autograd.functional_hvp},
        autograd.functional_hvp,
    ),
    "adagrad_step": Race(MAIN, {"exgrad": ours.adagrad_step, "torch.optim": autograd.adagrad_step}),
    "lazy_norm": Race(
        ["bilinear"], {"exgrad": ours.lazy_norm, "dense": autograd.dense_norm}, autograd.kronecker_norm
    ),
    **{f"scaling:{quantity}": scaling(quantity) for quantity in SCALED},
    **{f"scratch:{quantity}": scratch(quantity) for quantity in REDUCED},
}
