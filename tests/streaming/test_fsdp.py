"""Streams under FSDP2, on real ranks, against the loop in one process on the joined batch."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import exgrad
from tests.support import oracle
from tests.support.checks import count_passes
from tests.support.ranks import error_of, run_on_ranks


class Block(nn.Module):
    def __init__(self, lora, experts):
        super().__init__()
        self.norm, self.mix, self.out = nn.LayerNorm(6), nn.Linear(6, 18), nn.Linear(6, 6)
        self.requires_grad_(not lora)
        self.adapter = nn.Sequential(nn.Linear(6, 2, bias=False), nn.Linear(2, 6, bias=False))
        self.experts = nn.ModuleList([nn.Linear(6, 6) for _ in range(experts)])

    def forward(self, x):
        query, key, value = self.mix(self.norm(x))[:, None].chunk(3, -1)
        x = x + self.out(F.scaled_dot_product_attention(query, key, value, is_causal=True)[:, 0])
        rows = x.flatten(0, 1)
        for number, expert in enumerate(self.experts):
            chosen = ((rows[:, 0] > rows[:, 1]) == number).nonzero()[:, 0]
            x = x + torch.zeros_like(rows).index_add(0, chosen, expert(rows[chosen])).view_as(x)
        return x + self.adapter(x).tanh()


class Decoder(nn.Module):
    def __init__(self, checkpointed=False, lora=False, experts=0):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(7, 6).requires_grad_(not lora)  # no number of ranks divides its rows
        self.blocks = nn.ModuleList([Block(lora, experts) for _ in range(2)])
        self.checkpointed = checkpointed

    def forward(self, ids):
        x = self.table(ids)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return x @ self.table.weight.T / 3


def sharded(model, **options):
    from torch.distributed.fsdp import fully_shard

    for module in (*model.blocks, model):
        fully_shard(module, **options)
    return model


IDS = torch.randint(7, (7, 5), generator=torch.Generator().manual_seed(0))
ROWS = {2: [slice(0, 4), slice(4, 7)], 4: [slice(0, 4), slice(4, 4), slice(4, 5), slice(5, 7)]}
SETUPS = {
    "plain": {},
    "checkpointed": {"checkpointed": True},
    "lora": {"checkpointed": True, "lora": True},
    "experts": {"checkpointed": True, "experts": 2},
    "bfloat16": {"checkpointed": True},
}
PASSES = ["own", "the user's", "another loss", "weights of zero on one rank"]


def losses_of(logits, ids):
    return F.cross_entropy(logits.float().transpose(1, 2), ids, reduction="none").mean(1)


def ask(g, direction):
    by_rank = {"norms": g.norms(), "gram": g.gram(), "dot": g.dot(direction), "sketch": g.sketch(3)}
    trees = {"mean": g.mean(), "square": g.second_moment(), "variance": g.variance()}
    return by_rank, trees | {"clipped": g.clip(dict.fromkeys(direction, 0.1)).sum()}


def streams_on_a_rank(rank, rows, setups, shape=None):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy

    found, ids = {}, IDS[rows[rank]]
    mesh = init_device_mesh("cpu", shape or (len(rows),), mesh_dim_names=shape and ("replicas", "shards"))
    for setup in setups:
        policy = MixedPrecisionPolicy(torch.bfloat16 if setup == "bfloat16" else None, torch.float32)
        model = sharded(Decoder(**SETUPS[setup]), mp_policy=policy, mesh=mesh)
        parameters = oracle.parameters_of(model)
        losses_of(model(ids), ids).sum().backward()
        grads = [p.grad.to_local() for p in parameters.values()]
        for kind in PASSES:
            model.zero_grad()
            losses = losses_of(logits := model(ids), ids)
            passes = count_passes(logits)
            with exgrad.stream(losses, model if kind == "own" else parameters) as g:
                by_rank, trees = ask(g, {name: p.detach() for name, p in parameters.items()})
                if kind == "the user's":
                    losses.sum().backward()
                elif kind == "another loss":
                    losses_of(logits, ids).sum().backward()
                elif kind != "own":
                    (losses * (rank != 0)).sum().backward()
                else:
                    trees["clipped as a whole"] = g.clip(0.5).sum()
            trees = {name: handle.result() for name, handle in trees.items()}
            assert all(
                tree[n].placements == p.placements for tree in trees.values() for n, p in parameters.items()
            )
            if kind in ("the user's", "another loss"):
                torch.testing.assert_close([p.grad.to_local() for p in parameters.values()], grads)
            found[setup, kind] = {
                "passes": len(passes),
                **{name: handle.result() for name, handle in by_rank.items()},
                **{name: {n: t.full_tensor() for n, t in tree.items()} for name, tree in trees.items()},
            }
    return found


@pytest.mark.parametrize(
    ("ranks", "setups", "shape"),
    [
        (2, list(SETUPS), None),
        (4, ["checkpointed"], None),
        pytest.param(4, ["lora"], (2, 2), marks=pytest.mark.exhaustive),
    ],
)
def test_ranks_equal_one_process_on_the_joined_batch(ranks, setups, shape):
    results = run_on_ranks(streams_on_a_rank, ranks, args=(ROWS[ranks], setups, shape), timeout=200)
    for setup in setups:
        model = Decoder(**SETUPS[setup])
        losses, tolerance = losses_of(model(IDS), IDS), 0.1 if setup == "bfloat16" else 1e-4
        looped, parameters = oracle.loop(losses, model), oracle.parameters_of(model)
        flat, sketch = oracle.flatten(looped), exgrad.gradients(losses, model).sketch(3)
        clipped = [
            g.flatten(1) * (0.1 / g.flatten(1).norm(dim=1, keepdim=True)).clamp(max=1)
            for g in looped.values()
        ]
        trees = {"mean": flat.mean(0), "square": flat.square().mean(0)}
        trees |= {"variance": flat.var(0, correction=0), "clipped": torch.cat(clipped, 1).sum(0)}
        trees["clipped as a whole"] = (0.5 / flat.norm(dim=1)).clamp(max=1) @ flat
        for kind in PASSES:
            for rows, result in zip(ROWS[ranks], results, strict=True):
                found, own = result[setup, kind], flat[rows]
                expected = {"norms": own.norm(dim=1), "gram": own @ own.T, "sketch": sketch[rows]}
                expected["dot"] = own @ oracle.flatten(parameters, 0).detach()
                for name, value in expected.items():
                    assert found[name].shape == value.shape
                    assert (found[name] - value).norm() <= tolerance * value.norm(), (setup, kind, name)
                for name in trees.keys() & found.keys():
                    oracle.assert_close(
                        oracle.flatten(found[name], 0), trees[name], tolerance, (setup, kind, name)
                    )
                # Which rows an expert took can be read only from a gathered unit, in a pass of its own.
                assert found["passes"] == (1 if kind == "the user's" else 2) + (setup == "experts")


def pairs_of_a_llama(rows, shard=None):
    """Two forward passes for each loss, as in DPO, and Hugging Face's own checkpointing."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=7, initializer_range=0.3, use_cache=False, **sizes))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for module in (*model.model.layers, model.lm_head, model) if shard else ():
        shard(module)
    chosen, rejected = (
        exgrad.losses.causal_lm(model(ids).logits, ids) for ids in (IDS[rows], IDS[rows].flip(1))
    )
    return model, F.softplus(chosen - rejected)


def pairs_on_a_rank(rank):
    from torch.distributed.fsdp import fully_shard

    model, losses = pairs_of_a_llama(ROWS[2][rank], fully_shard)
    model.set_requires_gradient_sync(False)  # as while accumulating
    with exgrad.stream(losses, model) as g:
        norms, squares = g.norms(), g.second_moment()
        losses.mean().backward()
    logits = model(IDS).logits
    with exgrad.stream(exgrad.losses.causal_lm(logits, IDS), model) as g:
        inner = g.norms()
        logits.square().mean().backward()  # it enters the head's unit before the stream takes its own pass
    plain = pairs_of_a_llama(slice(None))[0]
    expected = oracle.loop(exgrad.losses.causal_lm(plain(IDS).logits, IDS), plain)
    oracle.assert_close(inner.result(), oracle.flatten(expected).norm(dim=1), 1e-4)
    return norms.result(), {name: square.full_tensor() for name, square in squares.result().items()}


def test_units_that_run_twice():
    norms, squares = zip(*run_on_ranks(pairs_on_a_rank, timeout=200), strict=True)
    model, losses = pairs_of_a_llama(slice(None))
    flat = oracle.flatten(oracle.loop(losses, model))
    oracle.assert_close(torch.cat(norms), flat.norm(dim=1), 1e-4)
    oracle.assert_close(oracle.flatten(squares[0], 0), flat.square().mean(0), 1e-4)


def refusals_on_a_rank(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    def streamed(losses, wrt):
        with exgrad.stream(losses, wrt) as g:
            g.clip(1).sum()
            losses.sum().backward()

    warnings.simplefilter("ignore")
    model, x = sharded(Decoder()), torch.randn(4, 4)
    normalised = fully_shard(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))).train(rank == 0)
    split = parallelize_module(nn.Linear(4, 4), init_device_mesh("cpu", (2,)), ColwiseParallel())
    frozen = fully_shard(nn.Sequential(nn.BatchNorm1d(4, affine=False), nn.Linear(4, 4))).train(rank == 0)
    losses = losses_of(model(IDS), IDS)
    errors = {
        "exgrad.stream also takes": error_of(exgrad.gradients, losses, model),
        "is sharded": error_of(exgrad.hessians, losses, model.table.weight),
        "already averaged": error_of(streamed, losses if rank else losses.mean(), model),
        "BatchNorm": error_of(streamed, normalised(x).sin().sum(1), normalised),
        "clip would bound": error_of(streamed, frozen(x).sin().sum(1), frozen),
        "one per example": error_of(lambda: exgrad.stream(losses, model).sum(torch.ones(len(IDS) + rank))),
        "DTensor": error_of(streamed, split(x).sum(1), split),
        "only some": error_of(streamed, losses, [*model.parameters(), x.requires_grad_()]),
    }
    streamed(losses, model)  # the ranks are still in step
    return errors


def test_what_is_unsupported_is_refused_on_every_rank():
    for errors in run_on_ranks(refusals_on_a_rank, timeout=200):
        for words, error in errors.items():
            assert error.startswith("ExgradError") and words in error
