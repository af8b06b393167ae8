"""Two real gloo processes against one process on the joined batch."""

from contextlib import nullcontext
from functools import partial
from itertools import count

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from exgrad.optim import ExactAdaGrad, LevenbergMarquardt
from tests.optim.engine.test_subclass import EveryKind
from tests.optim.problems import (
    DETERMINISTIC,
    EVERY,
    SIX,
    assert_near,
    assert_same,
    batches,
    forward,
    fresh,
    grads,
    network,
    part,
    snapshot,
    train,
    weights,
)
from tests.support.ranks import error_of, run_on_ranks

DATA = batches(4, 8)
CUTS = [4, 1, 8, 0]  # rank 0 has so many of the 8 examples: even, uneven, all and none
DDP_OPTIONS = {"plain": {}, "static": {"static_graph": True}, "find_unused": {"find_unused_parameters": True}}


def share(batch, cut, rank):
    """`rank=None` is the single process."""
    return batch if rank is None else part(batch, slice(cut, None) if rank else slice(cut))


def build_on(rank, build, model):
    return build(model.parameters(), group=False if rank is None else dist.group.WORLD)


def uneven(rank, build):
    model = network()
    data = [share(batch, cut, rank) for batch, cut in zip(DATA, CUTS, strict=True)]
    return train(model, build_on(rank, build, model), data)


def accumulated_and_clipped(rank, build):
    model = network()
    optimizer = build_on(rank, build, model)
    for first, second in (DATA[:2], DATA[2:]):
        optimizer.backward(*forward(model, share(first, 3, rank)))
        optimizer.backward(*forward(model, share(second, 6, rank)))
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
    return weights(model)


def head_on_one_rank(rank, build):
    model = network()
    optimizer = build_on(rank, build, model)
    for batch in DATA[:2]:
        for owner in (0, 1) if rank is None else (rank,):
            optimizer.backward(*forward(model if owner else model[:3], share(batch, 3, owner)))
        optimizer.step()
    return weights(model)


def wrapped(rank, build, options):
    """Three of our steps, and then ordinary ones that need DDP's reducer."""
    model = network(seed=rank or 0)
    model = model if rank is None else DistributedDataParallel(model, **options)
    after = train(model, build_on(rank, build, model), [share(batch, 3, rank) for batch in DATA[:3]])
    for _ in range(2):
        model.zero_grad()
        forward(model, share(DATA[3], 4, rank))[0].mean().backward()
    return torch.cat([after, grads(model)])


def reduced(rank, build, options):
    """Two passes a step, the first without synchronising, against `backward` in one process."""
    model = network()
    optimizer = build_on(rank, build, model)
    if rank is None:
        return train(model, optimizer, DATA[:3])
    model = DistributedDataParallel(model, **options)
    for batch in DATA[:3]:
        for piece in (rank, 2 + rank):
            # torch itself fails on no_sync with a static graph.
            with model.no_sync() if piece < 2 and not model.static_graph else nullcontext():
                before = dist.group.WORLD._get_sequence_number_for_group()
                (
                    optimizer.reduce(*forward(model, part(batch, slice(2 * piece, 2 * piece + 2)))) / 2
                ).backward()
                if batch is DATA[2] and not model.require_backward_grad_sync:
                    assert dist.group.WORLD._get_sequence_number_for_group() == before
        optimizer.step()
        model.zero_grad()
    return weights(model)


class Branching(nn.Sequential):
    def forward(self, inputs, has_head):
        hidden = self[2](self[1](self[0](inputs)))
        return self[3](hidden) if has_head else hidden[:, :3]


def reduced_with_a_head_on_one_rank(rank):
    model = Branching(*network())
    optimizer = build_on(rank, ExactAdaGrad, model)
    model = model if rank is None else DistributedDataParallel(model, find_unused_parameters=True)
    for batch in DATA[:2]:
        for owner in (0, 1) if rank is None else (rank,):
            loss = optimizer.reduce(*forward(partial(model, has_head=owner), share(batch, 4, owner)))
            (loss / 2 if rank is None else loss).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def reduced_on_unequal_batches(rank):
    """DistributedDataParallel averages the ranks' means, so the smaller batch's examples count for more."""
    model = network()
    optimizer = build_on(rank, EveryKind, model)
    if rank is None:
        shares = torch.tensor([8 / 2 / 3] * 3 + [8 / 2 / 5] * 5, dtype=torch.float64)
        optimizer.backward(shares * forward(model, DATA[0])[0])
    else:
        model = DistributedDataParallel(model)
        optimizer.reduce(*forward(model, share(DATA[0], 3, rank))).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.05)
    optimizer.step()
    return weights(model)


def reduced_without_averaging(rank):
    model, optimizer = fresh(ExactAdaGrad, group=True)
    optimizer.reduce(*forward(model, share(DATA[0], 4, rank))).backward()
    optimizer.step()


def least_squares(rank, size, **options):
    """With 3 residuals per example and 53 parameter entries, sizes 8 and 24 lie on the two sides."""
    model = network()
    optimizer, losses = build_on(rank, partial(LevenbergMarquardt, **options), model), []
    for batch, cut in zip(batches(4, size), [size // 2, 1, size, 0], strict=True):
        inputs = share(batch, cut, rank)[0]
        losses.append(optimizer.step(lambda x=inputs: model(x) - x[:, :3].sin()))
    return torch.cat([weights(model), torch.tensor(losses, dtype=torch.float64)])


def minimized(rank):
    """The last entry is never used, so the test for a plateau runs too."""
    p = torch.nn.Parameter(torch.ones(3, dtype=torch.float64))
    t = share(DATA[0], 3, rank)[0][:, 0]
    optimizer = build_on(rank, LevenbergMarquardt, torch.nn.ParameterList([p]))
    fit = optimizer.minimize(lambda: p[0] * (p[1] * t).exp() - t.sin() - 2)
    return torch.tensor([*p.tolist(), fit.cost, fit.converged], dtype=torch.float64).round(decimals=5)


def least_squares_failing_on_rank_1(rank, size, failing_call):
    model, calls = network(), count()
    optimizer, inputs = build_on(rank, LevenbergMarquardt, model), batches(1, size // 2, seed=rank)[0][0]

    def closure():
        if next(calls) == failing_call and rank == 1:
            raise RuntimeError("the loader broke")
        return model(inputs) - 1

    message = error_of(optimizer.step, closure)
    assert_same(weights(model), weights(network()))
    return message, optimizer.step(closure) - optimizer.step(closure)


def with_each(scenario, builds):
    return {f"{scenario.__name__}-{name}": partial(scenario, build=build) for name, build in builds.items()}


# One for each way in which statistics travel: as trees, as factors, and not at all.
KINDS = {name: EVERY[name] for name in ("ExactAdaGrad", "NaturalGradient", "ExactAdam-batch")}
SCENARIOS = {
    **with_each(uneven, DETERMINISTIC),
    **with_each(accumulated_and_clipped, SIX | KINDS),
    **with_each(head_on_one_rank, SIX | KINDS),
    **{
        f"reduced-{kind}-{name}": partial(reduced, build=EVERY[name], options=options)
        for kind, options in DDP_OPTIONS.items()
        for name in (["ExactAdaGrad"] if options else [*SIX, "ExactAdam-batch", "ExactAdam-variance"])
    },
    "reduced_with_a_head_on_one_rank": reduced_with_a_head_on_one_rank,
    "reduced_on_unequal_batches": reduced_on_unequal_batches,
    "minimized": minimized,
    "a subclass": partial(uneven, build=EveryKind),
    **{
        f"least_squares-{size}-{momentum}": partial(least_squares, size=size, momentum=momentum)
        for size in (8, 24)
        for momentum in (0, 0.5)
    },
    **{
        f"ddp-{kind}-{name}": partial(wrapped, build=EVERY[name], options=options)
        for kind, options in DDP_OPTIONS.items()
        for name in KINDS
    },
}
SAMPLED = [name for name in EVERY if name not in DETERMINISTIC]
FAULTS = {
    "nan": "not finite",
    "scalar": "reduction",
    "ordinary": "optimizer.backward(losses)",
    "nan_in_grad": "not finite",
    "closure": "the loader broke",
}


def fail_on_rank_1(rank, build, fault):
    model = network()
    optimizer = build_on(rank, build, model)
    train(model, optimizer, [share(DATA[0], 4, rank)])
    before = snapshot(model, optimizer)

    def closure():
        if rank == 1:
            raise RuntimeError("the loader broke")
        return forward(model, DATA[1])

    def attempt():
        if fault == "closure":
            return optimizer.step(closure)
        losses, outputs = forward(model, DATA[1])
        if rank == 1 and fault == "ordinary":
            losses.mean().backward()
        else:
            spoilt = {"nan": losses * torch.nan, "scalar": losses.mean()}
            optimizer.backward(spoilt.get(fault, losses) if rank == 1 else losses, outputs)
        if rank == 1 and fault == "nan_in_grad":
            model[0].bias.grad[0] = torch.nan
        return optimizer.step()

    message, after = error_of(attempt), snapshot(model, optimizer)
    assert_same((after[0], after[2]), (before[0], before[2]))
    return message, train(model, optimizer, [share(DATA[1], 4, rank)])


def count_collectives(rank, build):
    model = nn.Sequential(*network(), *(nn.Linear(3, 3).double() for _ in range(10)))
    DistributedDataParallel(model)  # copies rank 0's weights
    optimizer = build_on(rank, build, model)
    train(model, optimizer, DATA[:1])
    before = dist.group.WORLD._get_sequence_number_for_group()
    train(model, optimizer, DATA[:1])
    return dist.group.WORLD._get_sequence_number_for_group() - before


def sharded():
    weight = distribute_tensor(torch.ones(4, 2), init_device_mesh("cpu", (2,)), [Shard(0)]).requires_grad_()
    ExactAdaGrad([weight], group=True).backward(torch.ones(3, 4) @ weight.full_tensor().sum(1))


def everything(rank):
    different = network(seed=rank)
    model, together = fresh(ExactAdaGrad, group=True)
    return {
        "weights": {name: scenario(rank) for name, scenario in SCENARIOS.items()},
        "sampled": {name: uneven(rank, EVERY[name]) for name in SAMPLED},
        "faults": {
            (name, fault): fail_on_rank_1(rank, KINDS[name], fault) for name in KINDS for fault in FAULTS
        },
        "least squares": [
            least_squares_failing_on_rank_1(rank, size, call) for size in (8, 24) for call in (0, 2, 3)
        ],
        "collectives": {name: count_collectives(rank, build) for name, build in SIX.items()},
        "no group": {name: error_of(fresh, build) for name, build in SIX.items()},
        "alone": train(*fresh(ExactAdaGrad, group=False), DATA[: rank + 1]),
        "different": error_of(train, different, build_on(rank, ExactAdaGrad, different), DATA),
        "sharded": error_of(sharded),
        "not averaged": error_of(reduced_without_averaging, rank),
        "all empty": error_of(train, model, together, [part(DATA[0], slice(0))]),
    }


@pytest.fixture(scope="module")
def results():
    return run_on_ranks(everything)


@pytest.mark.parametrize("name", SCENARIOS)
def test_two_ranks_equal_one_process(results, name):
    assert_same(results[0]["weights"][name], results[1]["weights"][name])
    assert_near(results[0]["weights"][name], SCENARIOS[name](None), 1e-8)


@pytest.mark.parametrize("name", SAMPLED)
def test_sampled_fishers_keep_the_replicas_equal(results, name):
    assert_same(results[0]["sampled"][name], results[1]["sampled"][name])
    assert (results[0]["sampled"][name] != weights(network())).all()


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", KINDS)
def test_a_failure_on_one_rank_is_raised_on_both_and_training_goes_on(results, name, fault):
    assert "rank 1 failed" in results[0]["faults"][name, fault][0]
    for result in results:
        message, later = result["faults"][name, fault]
        assert FAULTS[fault] in message
        assert_near(later, train(*fresh(KINDS[name]), DATA[:2]), 1e-8)


def test_a_least_squares_step_that_fails_on_one_rank_is_undone_on_both(results):
    for message, decrease in (outcome for result in results for outcome in result["least squares"]):
        assert "the loader broke" in message and decrease > 0


def test_a_step_takes_a_few_collectives_however_many_parameters(results):
    assert all(0 < count <= 12 for count in results[0]["collectives"].values()), results[0]["collectives"]


def test_leaving_out_the_group_is_an_error(results):
    for message in (message for result in results for message in result["no group"].values()):
        assert message.startswith("ExgradError") and "group.WORLD" in message and "group=False" in message


def test_a_sharded_parameter_is_refused(results):
    assert all(
        result["sharded"].startswith("ExgradError") and "DTensor" in result["sharded"] for result in results
    )


def test_reduce_refuses_gradients_that_are_not_averaged(results):
    for result in results:
        assert "leaves the averaging to DistributedDataParallel" in result["not averaged"]


def test_group_false_keeps_a_rank_on_its_own(results):
    for rank, result in enumerate(results):
        assert_near(result["alone"], train(*fresh(ExactAdaGrad), DATA[: rank + 1]))


def test_replicas_that_start_apart_and_an_empty_batch_are_refused(results):
    for result in results:
        assert "differs between ranks 0 and 1" in result["different"]
        assert "empty on every rank" in result["all empty"]
