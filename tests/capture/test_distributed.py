"""`gradients` on a model wrapped for several processes, with two real gloo ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import exgrad
from tests.support import oracle
from tests.support.checks import any_speed
from tests.support.oracle import assert_close, flatten
from tests.support.ranks import error_of, run_on_ranks
from tests.zoo.registry import Kit

STEPS = 3
SETTINGS = {
    "plain": {},
    "bucket_view": {"gradient_as_bucket_view": True},
    "find_unused": {"find_unused_parameters": True},
    "static_graph": {"static_graph": True},
}


class Rearrange(nn.Module):
    def __init__(self, route):
        super().__init__()
        self.route = route

    def forward(self, hidden):
        routes = {
            "structure": hidden,
            "probe": hidden[torch.arange(len(hidden)).roll(1)],
            "loop": hidden.cumsum(0),
        }
        return routes[self.route]


def network(route="structure"):
    torch.manual_seed(0)
    return Kit(5, torch.float64, "cpu").chain(nn.Linear(4, 6), Rearrange(route), nn.Tanh(), nn.Linear(6, 3))


def train(rank, settings, route):
    """Each step asks exgrad first and then takes an ordinary backward pass."""
    wrapped, collectives, records = DistributedDataParallel(network(route), **settings), [], []

    def counting_hook(state, bucket):
        collectives.append(bucket.index())
        return allreduce_hook(state, bucket)

    wrapped.register_comm_hook(None, counting_hook)
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.1)
    torch.manual_seed(1 + rank)
    for _ in range(STEPS):
        optimizer.zero_grad()
        collectives.clear()
        x, plain = torch.randn(3 + rank, 4, dtype=torch.float64), copy.deepcopy(wrapped.module)
        losses = wrapped(x).sin().sum(1)
        record = {"expected": flatten(oracle.loop(plain(x).sin().sum(1), plain))}
        try:
            with any_speed():
                g = exgrad.gradients(losses, wrapped)
            record.update(actual=g.flat(), names=list(g.stack()))
        except exgrad.ExgradError as error:
            record["refusal"] = str(error)
        record["collectives_in_exgrad"] = len(collectives)
        losses.mean().backward()
        record.update(collectives=len(collectives), grad=flatten([p.grad for p in wrapped.parameters()], 0))
        optimizer.step()
        records.append(record)
    return records


def sharded_errors():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    mesh, x = dist.init_device_mesh("cpu", (2,)), torch.ones(3, 4, dtype=torch.float64)
    weight = nn.Parameter(distribute_tensor(torch.ones(4, 6, dtype=torch.float64), mesh, [Shard(1)]))
    losses = (distribute_tensor(x, mesh, [Replicate()]) @ weight).full_tensor().sum(1)
    model = fully_shard(network(), mesh=mesh)
    gathered = fully_shard(network(), mesh=mesh, reshard_after_forward=True)
    return {
        "dtensor": error_of(exgrad.gradients, losses, weight),
        "fsdp": error_of(exgrad.gradients, model(x).sum(1), model),
        "fsdp_resharded": error_of(exgrad.gradients, gathered(x).sum(1), gathered),
    }


def on_each_rank(rank):
    runs = {
        (name, route): train(rank, settings, route)
        for name, settings in SETTINGS.items()
        for route in ("structure", "probe", "loop")
    }
    return {**runs, **sharded_errors()}


@pytest.fixture(scope="module")
def ranks():
    return run_on_ranks(on_each_rank, timeout=180)


@pytest.mark.parametrize("route", ["structure", "probe", "loop"])
@pytest.mark.parametrize("name", SETTINGS)
def test_the_reducer_is_left_in_order(ranks, name, route):
    names = [f"module.{name}" for name, _ in network().named_parameters()]
    for records in zip(*(rank[name, route] for rank in ranks), strict=True):
        average = sum(record["expected"].mean(0) for record in records) / 2
        for record in records:
            if "refusal" in record:
                assert name == "static_graph" and "static_graph" in record["refusal"]
            else:
                assert record["names"] == names
                assert_close(record["actual"], record["expected"], 1e-9)
            assert (record["collectives_in_exgrad"], record["collectives"]) == (0, 1)
            assert_close(record["grad"], average, 1e-9, "the synchronised gradient")


@pytest.mark.parametrize("kind", ["dtensor", "fsdp", "fsdp_resharded"])
def test_sharded_parameters_get_a_clear_error(ranks, kind):
    for rank in ranks:
        assert str(rank[kind]).startswith("ExgradError"), rank[kind]
        assert "shard" in rank[kind].lower()
