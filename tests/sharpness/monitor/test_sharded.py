"""The monitor and a store's build under FSDP2, on two gloo ranks, against one process."""

import pandas as pd
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from exgrad import influence
from exgrad.cluster import cluster_gradients
from exgrad.losses import causal_lm
from exgrad.sharpness import Monitor
from exgrad.store import GradientStore
from tests.store.problems import contents, counting
from tests.support.ranks import error_of, run_on_ranks

IDS = torch.randint(7, (30, 6), generator=torch.Generator().manual_seed(0))


class Decoder(nn.Module):
    """With a tied head, a frozen weight and checkpointing."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 5)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(5), nn.Linear(5, 5), nn.Tanh()) for _ in range(2)
        )
        self.blocks[0][1].weight.requires_grad_(False)

    def forward(self, ids):
        hidden = self.embedding(ids)
        for block in self.blocks:
            hidden = hidden + checkpoint(block, hidden, use_reentrant=False)
        return hidden @ self.embedding.weight.T


def decoder(rank):
    torch.manual_seed(0)
    model = Decoder().double()
    for unit in () if rank is None else (*model.blocks, model):
        fully_shard(unit)
    return model


def share(ids, rank, cut):
    return ids if rank is None else ids[cut:] if rank else ids[:cut]


def monitored(rank, accumulation):
    """Five batches, which the ranks share unequally. The run is resumed once, and two steps stay where they are."""
    model = decoder(rank)
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    monitor = Monitor(model, accumulation=accumulation)
    for call, (rows, cut) in enumerate(zip(torch.arange(30).split(6), [3, 2, 6, 1, 4], strict=True)):
        rows = share(rows, rank, cut)
        losses = causal_lm(model(IDS[rows]), IDS[rows])
        readings = monitor.observe(losses, rows)
        (losses.sum() * (1 if rank is None else 2) / 6).backward()
        if (call + 1) % accumulation == 0 or call == 4:
            if call > 1:
                optimizer.step()
            optimizer.zero_grad()
            assert rank == 1 or readings["examples"]
        if call == 3:
            state, monitor = monitor.state_dict(), Monitor(model, accumulation=accumulation)
            monitor.load_state_dict(state)
    return monitor.history()


def stores(rank, folder):
    model, found = decoder(rank), {}
    options = {"loss": causal_lm, "chunk_size": 4}
    for name, cut, dim in [("sketched", 21, 16), ("whole", 30, 200)]:
        ids = share(IDS, rank, cut)
        found[name] = contents(GradientStore.build(model, (ids, ids), sketch_dim=dim, **options))
    with counting(model, 2), pytest.raises(KeyboardInterrupt):
        GradientStore.build(model, (IDS, IDS), folder, sketch_dim=16, **options)
    store = GradientStore.build(decoder(rank), (IDS, IDS), folder, sketch_dim=16, **options)
    assert store._probe is not None
    return found | {"resumed": contents(store)}


def on_each_rank(rank, folder):
    model = decoder(rank)
    errors = [
        error_of(Monitor, model, sharpness_every=1),
        error_of(cluster_gradients, model, (IDS, IDS), loss=causal_lm, group=True),
    ]
    readings = Monitor(model).observe(losses := causal_lm(model(IDS), IDS))
    errors.append(error_of(dict, readings))
    losses.mean().backward()
    return [monitored(rank, accumulation) for accumulation in (1, 2)], stores(rank, folder), errors


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sharded")


@pytest.fixture(scope="module")
def ranks(folder):
    return run_on_ranks(on_each_rank, args=(folder,))


def test_the_monitor_reads_the_joined_batch(ranks):
    for at, accumulation in enumerate((1, 2)):
        for histories, _, _ in ranks:
            pd.testing.assert_frame_equal(histories[at], monitored(None, accumulation), rtol=1e-8)


def test_a_store_is_that_of_one_process_and_serves_the_whole_model(ranks, folder, tmp_path):
    expected = stores(None, tmp_path)
    for _, found, _ in ranks:
        assert_close(found, expected)
    both = [
        influence.scores(decoder(None), GradientStore(path), (IDS[:2], IDS[:2]), loss=causal_lm)
        for path in (folder, tmp_path)
    ]
    assert_close(*both)


def test_what_needs_whole_weights_or_a_pass_is_refused_on_every_rank(ranks):
    for _, _, errors in ranks:
        for error, cause in zip(errors, ["sharded", "sharded", "before backward()"], strict=True):
            assert error.startswith("ExgradError") and cause in error
