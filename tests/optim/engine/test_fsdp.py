"""ExactAdaGrad and ExactAdam under FSDP2, on real gloo ranks, against one process on the joined batch."""

from functools import cache, partial
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.utils.checkpoint import checkpoint

from exgrad.optim import ExactAdaGrad, ExactAdam, LevenbergMarquardt
from tests.optim.engine.test_subclass import EveryKind
from tests.optim.problems import SIX, assert_near, assert_same
from tests.support.ranks import error_of, run_on_ranks

STEPS = torch.randint(11, (4, 12, 5), generator=torch.Generator().manual_seed(0))
EVEN = {2: [0, 6, 12], 4: [0, 3, 6, 9, 12]}
UNEVEN = {2: [0, 4, 12], 4: [0, 2, 6, 8, 12]}
ONE_EMPTY = {2: [0, 12, 12], 4: [0, 4, 4, 6, 12]}
ADAGRAD = partial(ExactAdaGrad, lr=0.02, eps=1e-3)
ADAM = partial(ExactAdam, lr=0.02, eps=1e-3, weight_decay=0.1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(6)
        self.layer = nn.Linear(6, 6)
        self.lora_down = nn.Linear(6, 1, bias=False)  # one row, so most ranks' shards are empty
        self.lora_up = nn.Linear(1, 6, bias=False)

    def forward(self, hidden):
        normed = self.norm(hidden)
        return hidden + (self.layer(normed) + self.lora_up(self.lora_down(normed))).tanh()


class Decoder(nn.Module):
    """With a head that is tied to the embedding. It returns one loss per sequence."""

    def __init__(self, checkpointed=False):
        super().__init__()
        self.table = nn.Embedding(11, 6)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight = self.table.weight
        self.checkpointed = checkpointed

    def forward(self, ids):
        hidden = self.table(ids[:, :-1])
        for block in self.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=False) if self.checkpointed else block(hidden)
        logits = self.head(hidden).to(torch.promote_types(hidden.dtype, torch.float32))
        return -logits.log_softmax(2).gather(2, ids[:, 1:, None]).mean((1, 2))


@cache
def mesh_of(replicas):
    if replicas == 1:
        return init_device_mesh("cpu", (dist.get_world_size(),))
    return init_device_mesh("cpu", (replicas, 2), mesh_dim_names=("replicas", "shards"))


def decoder(lora=False, checkpointed=False, half=False, replicas=1):
    torch.manual_seed(0)
    model = Decoder(checkpointed).to(torch.float32 if half else torch.float64)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora" in name or not lora)
    if dist.is_initialized():
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if half else MixedPrecisionPolicy()
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh_of(replicas), mp_policy=policy)
    return model


def mine(ids, cuts):
    return (
        ids[slice(*list(pairwise(cuts[dist.get_world_size()]))[dist.get_rank()])]
        if dist.is_initialized()
        else ids
    )


def whole(model):
    tensors = (p.full_tensor() if isinstance(p, DTensor) else p for p in model.state_dict().values())
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def run(model, optimizer, steps, route="reduce", cuts=UNEVEN, passes=1, syncs=True, clip=None):
    for ids in steps:
        if not dist.is_initialized():
            optimizer.backward(model(ids))
        for at, rows in enumerate(mine(ids, cuts).tensor_split(passes) if dist.is_initialized() else ()):
            model.set_requires_gradient_sync(syncs or at == passes - 1)
            if route == "backward":
                optimizer.backward(model(rows))
            else:
                by_hand = len(rows) * dist.get_world_size() / len(ids)
                (optimizer.reduce(model(rows)) * (by_hand if route == "weighted" else 1 / passes)).backward()
        if clip:
            assert nn.utils.clip_grad_norm_(model.parameters(), clip) > clip
        optimizer.step()
        model.zero_grad()
    return whole(model)


def trained(build=ADAM, model=(), **options):
    network = decoder(**dict(model))
    return run(network, build(network.parameters()), STEPS[:2], **options)


def with_a_divisor_of_one():
    model = decoder()
    if not dist.is_initialized():
        return run(model, ADAGRAD(model.parameters()), STEPS[:2])
    for module in (*model.blocks, model):
        module.set_gradient_divide_factor(1.0)
        getattr(module, "set_force_sum_reduction_for_comms", bool)(True)
    # The gradients are larger by the number of ranks, which only eps tells.
    return run(model, ADAGRAD(model.parameters(), eps=1e-3 * dist.get_world_size()), STEPS[:2])


SCENARIOS = {
    "adagrad": partial(trained, ADAGRAD, cuts=EVEN),
    "adam, unequal batches, clipped": partial(trained, clip=0.1),
    "weighted by hand, accumulated": partial(trained, route="weighted", passes=2),
    "accumulated without syncing": partial(trained, ADAGRAD, passes=2, syncs=False, clip=0.1),
    "checkpointed": partial(trained, model={"checkpointed": True}),
    "lora": partial(trained, model={"lora": True}),
    "an empty rank": partial(trained, cuts=ONE_EMPTY),
    "variance": partial(trained, partial(ADAM, statistic="variance")),
    "batch form": partial(trained, partial(ADAM, per_example=False)),
    "a divisor of one": with_a_divisor_of_one,
    "two replicas": partial(trained, model={"replicas": 2}),
    "backward": partial(trained, ADAGRAD, route="backward", clip=0.1),
    "backward, accumulated": partial(trained, model={"checkpointed": True}, route="backward", passes=3),
    "backward, lora": partial(trained, model={"lora": True}, route="backward", cuts=ONE_EMPTY),
    "backward, batch form": partial(trained, partial(ADAM, per_example=False), route="backward"),
    "bfloat16": partial(trained, ADAGRAD, model={"half": True}),
    "backward, bfloat16": partial(trained, ADAGRAD, model={"half": True}, route="backward"),
}
ON_FOUR = ["adam, unequal batches, clipped", "two replicas", "backward, lora"]
ON_TWO = [name for name in SCENARIOS if name not in ON_FOUR[1:]]


def resumed(build, folder, is_second_half):
    model = decoder()
    optimizer = build(model.parameters(), group=dist.is_initialized())
    if not is_second_half:
        run(model, optimizer, STEPS[:2])
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    if not is_second_half:
        dcp.save(state, checkpoint_id=folder)
        return [
            t.to_local().shape for t in optimizer.state[model.table.weight].values() if torch.is_tensor(t)
        ]
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return run(model, optimizer, STEPS[2:])


def refused(fault):
    """The error, if the weights have stayed, and the weights after two further steps."""
    model, is_last = decoder(), dist.get_rank() == dist.get_world_size() - 1
    optimizer, start = ADAM(model.parameters()), whole(model)

    def attempt():
        losses = model(mine(STEPS[0], EVEN))
        fault(optimizer, losses, is_last)
        optimizer.step()

    message = error_of(attempt)
    assert_same(whole(model), start)
    model.zero_grad()
    return message, run(model, optimizer, STEPS[:2])


FAULTS = {
    "not finite": lambda opt, losses, last: opt.backward(losses * (torch.nan if last else 1)),
    "different factors": lambda opt, losses, last: (opt.reduce(losses) * (1 + last)).backward(),
    "term beside": lambda opt, losses, last: (opt.reduce(losses) + last * losses[0]).backward(),
}


def on_two(rank, folder):
    whole_only = [*list(SIX.values())[2:], EveryKind, LevenbergMarquardt]
    return {
        "weights": {name: SCENARIOS[name]() for name in ON_TWO},
        "saved": [resumed(build, folder / build.func.__name__, False) for build in (ADAGRAD, ADAM)],
        "faults": {cause: refused(fault) for cause, fault in FAULTS.items()},
        "matrices": [error_of(build, decoder().parameters()) for build in whole_only],
    }


def on_four(rank, folder):
    return {
        "weights": {name: SCENARIOS[name]() for name in ON_FOUR},
        "resumed": [resumed(build, folder / build.func.__name__, True) for build in (ADAGRAD, ADAM)],
    }


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    return {2: run_on_ranks(on_two, 2, args=(folder,)), 4: run_on_ranks(on_four, 4, args=(folder,))}


@pytest.mark.parametrize(("size", "name"), [(2, name) for name in ON_TWO] + [(4, name) for name in ON_FOUR])
def test_the_ranks_equal_one_process(results, size, name):
    expected = SCENARIOS[name]()
    moved = expected - whole(decoder()).to(expected)
    for result in results[size]:
        error = (result["weights"][name] - expected).norm() / moved.norm()
        assert error < (0.03 if "bfloat16" in name else 1e-9)


def test_sharded_state_resumes_on_another_number_of_ranks(results):
    assert [result["saved"] for result in results[2]] == [[[(n, 6)], [(n, 6)] * 2] for n in (6, 5)]
    for build, weights in zip((ADAGRAD, ADAM), results[4][0]["resumed"], strict=True):
        model = decoder()
        assert_near(weights, run(model, build(model.parameters()), STEPS))


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_on_one_rank_is_raised_on_all_and_training_goes_on(results, cause):
    for result in results[2]:
        message, later = result["faults"][cause]
        assert message.startswith("ExgradError") and cause in message
        assert_near(later, trained())


def test_methods_that_need_whole_gradients_are_refused_on_every_rank(results):
    for result in results[2]:
        assert all("Use ExactAdam or ExactAdaGrad" in message for message in result["matrices"])
