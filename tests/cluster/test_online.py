import io

import pytest
import torch
import torch.nn.functional as F

from exgrad import ExgradError
from exgrad.cluster import OnlineSampler
from tests.support.ranks import run_on_ranks

SIZE, BATCH = 400, 20
DATA = torch.arange(SIZE), torch.zeros(SIZE, dtype=torch.long)
EASY, HARD, WRONG = slice(0, 280), slice(280, 360), slice(360, 400)
MARGINS = torch.cat([torch.full((280,), 6.0), torch.zeros(80), torch.full((40,), -6.0)])


def steps(sampler, epochs=1, **options):
    """As if a model gave each example its margin. Yields each batch's rows and weights."""
    for _ in range(epochs):
        for (places, targets), rows, weights in sampler.loader(DATA, **options):
            assert torch.equal(places, rows)
            outputs = F.pad(MARGINS[rows, None], (0, 1)).requires_grad_()
            sampler.observe(rows, F.cross_entropy(outputs, targets, reduction="none"), outputs)
            yield rows.tolist(), weights.tolist()


def rows_of(batches):
    return torch.tensor([row for rows, _ in batches for row in rows])


def test_the_first_epoch_has_everything_and_later_ones_favour_the_hard_but_not_the_wrong():
    sampler = OnlineSampler(SIZE, BATCH, correction=0)
    assert rows_of(steps(sampler)).sort().values.tolist() == list(range(SIZE))
    rows = rows_of(steps(sampler))
    assert len(rows) == len(rows.unique()) == 160 == len(sampler) * BATCH
    shares = rows_of(steps(sampler, 20)).bincount(minlength=SIZE) / 20
    assert shares[HARD].mean() > 0.95 and shares[EASY].mean() < 0.3
    assert shares[WRONG].sum() / 160 < 0.11
    assert sampler.probabilities.min() >= 0.1 - 1e-9


@pytest.mark.parametrize("batch", [2, BATCH])
def test_by_default_every_kind_of_example_gets_its_share_of_the_weight(batch):
    sampler, totals = OnlineSampler(SIZE, batch), torch.zeros(SIZE)
    for rows, weights in list(steps(sampler, 12))[SIZE // batch :]:
        assert batch < BATCH or sum(weights) == pytest.approx(1)
        totals[rows] += torch.tensor(weights)
    shares = [float(totals[kind].sum()) / (11 * len(sampler)) for kind in (EASY, HARD, WRONG)]
    assert shares == pytest.approx([0.7, 0.2, 0.1], rel=0.03)


def test_logistic_regression_predicts_as_many_positives_as_there_are():
    torch.manual_seed(0)
    inputs, model = torch.randn(2000, 2), torch.nn.Linear(2, 1)
    targets = torch.bernoulli(torch.sigmoid(inputs[:, :1] - 2.2))
    sampler = OnlineSampler(2000, 100)
    for epoch in range(20):
        optimizer = torch.optim.SGD(model.parameters(), 2 * 0.85**epoch)
        for (x, y), rows, weights in sampler.loader((inputs, targets)):
            losses = F.binary_cross_entropy_with_logits(outputs := model(x), y, reduction="none")
            sampler.observe(rows, losses, outputs)
            optimizer.zero_grad()
            (weights @ losses).backward()
            optimizer.step()
    assert model(inputs).sigmoid().mean().item() == pytest.approx(targets.mean().item(), abs=0.005)


@pytest.mark.parametrize("stop", [7, 20, 23])
def test_it_resumes_in_the_middle_of_an_epoch(stop):
    expected, sampler, file = (
        list(steps(OnlineSampler(SIZE, BATCH), 4)),
        OnlineSampler(SIZE, BATCH),
        io.BytesIO(),
    )
    seen = [batch for _, batch in zip(range(stop), steps(sampler, 4), strict=False)]
    torch.save(sampler.state_dict(), file)
    resumed = OnlineSampler(SIZE, BATCH, seed=9, correction=0)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert (seen + list(steps(resumed, 4)))[: len(expected)] == expected


def test_workers_change_nothing():
    assert list(steps(OnlineSampler(SIZE, BATCH), 2, num_workers=1)) == list(
        steps(OnlineSampler(SIZE, BATCH), 2)
    )


def on_a_rank(rank):
    return list(steps(OnlineSampler(SIZE, BATCH, group=True), 3))


def test_two_ranks_share_the_batches_of_one_process():
    for first, second, whole in zip(
        *run_on_ranks(on_a_rank), steps(OnlineSampler(SIZE, BATCH), 3), strict=True
    ):
        assert (first[0], second[0]) == (whole[0][0::2], whole[0][1::2])
        assert first[1] == pytest.approx([2 * weight for weight in whole[1][0::2]])


def test_it_warns_if_it_is_told_nothing():
    loader = OnlineSampler(SIZE, BATCH).loader(DATA)
    list(loader)
    with pytest.warns(UserWarning, match="observe"):
        list(loader)


def test_bad_use():
    sampler, outputs = OnlineSampler(SIZE, BATCH), torch.zeros(2, 3, requires_grad=True)
    for arguments, message in [
        (([0, SIZE], outputs.sum(1), outputs), "rows is not"),
        (([0, 1], outputs.sum(), outputs), "reduction='none'"),
        (([0, 1], outputs.sum(1), outputs.detach()), "before backward"),
    ]:
        with pytest.raises(ExgradError, match=message):
            sampler.observe(*arguments)
    with pytest.raises(ExgradError, match="same data"):
        sampler.load_state_dict(OnlineSampler(SIZE + 1, BATCH).state_dict())
    with pytest.raises(ExgradError, match="not a share"):
        OnlineSampler(SIZE, BATCH, keep=0)
