"""`scores` and `top`: their arguments, and what each keeps of the blocks of scores."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from exgrad.checks import describe, require_count, require_memory
from exgrad.data import Data, Group, Loss, Ranks, Runner
from exgrad.data.layers import Layers, chosen_parameters
from exgrad.data.replicas import one_model
from exgrad.data.sources import fingerprint
from exgrad.errors import ExgradError
from exgrad.flat import FlatSpace
from exgrad.influence.blocks import CurvatureChoice, InfluenceOptions, ScoreBlock
from exgrad.influence.ekfac import EKFAC
from exgrad.influence.exact import exact_blocks
from exgrad.influence.sketched import sketched_blocks
from exgrad.store import GradientStore


def scores(
    model: nn.Module,
    train: Data | GradientStore,
    queries: Data,
    *,
    curvature: CurvatureChoice = "ekfac",
    damping: float | None = None,
    normalize: bool = False,
    layers: Layers = None,
    loss: Loss | None = None,
    query_loss: Loss | None = None,
    max_bytes: int = 2**30,
    chunk_size: int | None = None,
    seed: int = 0,
    progress: bool = False,
    group: Group = None,
) -> Tensor:
    """(Q, N) on the CPU: g_qᵀ (F + damping·I)⁻¹ g_i, where F is the mean Fisher of `train`.

    A positive score means that training example i lowers query q's loss.

    Args:
        train: a data set, for exact gradients, or a `GradientStore`, where F is its sketches' second moment.
        curvature: "ekfac", an `EKFAC` that was measured before, or None for plain inner products.
        damping: by default 0.3 times F's trace over the number of examples, or of parameters if they are fewer.
        normalize: give cosines, by dividing by both gradients' norms under the same inner product.
        layers: use only these modules or parameters, given as objects or by name.
        query_loss: what is measured on the queries, if it is not `loss`.
        max_bytes: room for the queries' gradients. A data set is read once for each such group of queries.
        group: the ranks share out `train`. Each passes all the queries.

    >>> model, train = nn.Linear(2, 2), (torch.tensor([[1.0, 0.0], [1.0, 0.1]]), torch.tensor([0, 1]))
    >>> scores(model, train, (torch.tensor([[1.0, 0.0]]), torch.tensor([0]))).sign()
    tensor([[ 1., -1.]])
    """
    options = InfluenceOptions(
        curvature, damping, normalize, layers, loss, query_loss, max_bytes, chunk_size, seed, progress, group
    )
    with _searching(model, train, queries, options) as search:
        size = math.prod(search.shape) * search.dtype.itemsize * (1 if search.ranks.size == 1 else 2)
        require_memory(size, torch.device("cpu"), "The matrix of scores", "Use top(), or pass fewer queries.")
        result = torch.zeros(search.shape, dtype=search.dtype)
        for block in search.blocks:
            result[block.queries[:, None], block.rows] = block.scores
        search.ranks.sum_([result])
    return result


def top(
    model: nn.Module,
    train: Data | GradientStore,
    queries: Data,
    *,
    k: int = 10,
    largest: bool = True,
    curvature: CurvatureChoice = "ekfac",
    damping: float | None = None,
    normalize: bool = False,
    layers: Layers = None,
    loss: Loss | None = None,
    query_loss: Loss | None = None,
    max_bytes: int = 2**30,
    chunk_size: int | None = None,
    seed: int = 0,
    progress: bool = False,
    group: Group = None,
) -> tuple[Tensor, Tensor]:
    """`(scores, rows)`, each (Q, k): every query's k highest `scores`, or with `largest=False` lowest, in that order.

    It never holds Q x N numbers. With fewer than k training examples, it gives them all.

    >>> model, train = nn.Linear(2, 2), (torch.tensor([[1.0, 0.0], [1.0, 0.1]]), torch.tensor([0, 1]))
    >>> top(model, train, (torch.tensor([[1.0, 0.0]]), torch.tensor([0])), k=1, largest=False)[1]
    tensor([[1]])
    """
    options = InfluenceOptions(
        curvature, damping, normalize, layers, loss, query_loss, max_bytes, chunk_size, seed, progress, group
    )
    k = require_count(k, "k")

    def best(candidates: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        values, rows = (torch.cat(parts, 1) for parts in zip(*candidates, strict=True))
        values, places = values.topk(k, largest=bool(largest))
        return values, rows.gather(1, places)

    with _searching(model, train, queries, options) as search:
        count, k = search.shape[0], min(k, search.shape[1])
        values = torch.full((count, k), -math.inf if largest else math.inf, dtype=search.dtype)
        rows = torch.zeros(count, k, dtype=torch.int64)
        for at, block_rows, block in search.blocks:
            found, places = block.topk(min(k, len(block_rows)), largest=bool(largest), sorted=False)
            values[at], rows[at] = best([(values[at], rows[at]), (found, block_rows[places])])
        return best(search.ranks.gather_objects((values, rows)))


class _Search(NamedTuple):
    shape: tuple[int, int]
    dtype: torch.dtype
    ranks: Ranks
    blocks: Iterator[ScoreBlock]  # this rank's share


@contextmanager
def _searching(
    model: nn.Module, train: Data | GradientStore, queries: Data, options: InfluenceOptions
) -> Iterator[_Search]:
    ranks = Ranks(options.group)
    reading: dict[str, Any] = {"chunk_size": options.chunk_size, "seed": options.seed}
    with ranks.together(), ExitStack() as stack:
        _check(options, train, queries)
        query_loss = options.loss if options.query_loss is None else options.query_loss
        asked = Runner(model, queries, loss=query_loss, ordered=True, **reading)
        stack.enter_context(asked.measuring())
        stack.enter_context(one_model(asked.model, ranks))
        parameters = _parameters(asked.model, train, options)
        _require_same_question(asked, list(parameters), train, options, ranks)
        if isinstance(train, GradientStore):
            blocks = sketched_blocks(train, asked, parameters, options)
            yield _Search((asked.size, len(train)), train.norms.dtype, ranks, blocks)
            return
        curvature = options.curvature
        reading |= {"loss": options.loss, "progress": options.progress, "group": options.group}
        runner = Runner(model, train, ordered=True, **reading)
        runner.description = "Scoring"
        if isinstance(curvature, str):
            curvature = EKFAC(model, train, layers=list(parameters), **reading)
        blocks = exact_blocks(runner, asked, parameters, curvature, options)
        yield _Search((asked.size, runner.size), FlatSpace(parameters).dtype, ranks, blocks)


def _parameters(
    model: nn.Module, train: Data | GradientStore, options: InfluenceOptions
) -> dict[str, Tensor]:
    made = train if isinstance(train, GradientStore) else options.curvature
    if not isinstance(made, GradientStore | EKFAC):
        return chosen_parameters(model, options.layers)
    subject = "The store" if made is train else "The EKFAC"
    made._origin.require(model, options.layers, subject)
    parameters = made._origin.parameters_of(model, subject)
    if made._probe is not None:
        uses_loss = made is not train or options.loss is not None or options.query_loss is None
        made._probe.require(model, parameters, options.loss, uses_loss, subject)
    return parameters


def _check(options: InfluenceOptions, train: object, queries: object) -> None:
    curvature, damping = options.curvature, options.damping
    is_known = curvature == "ekfac" if isinstance(curvature, str) else isinstance(curvature, EKFAC | None)
    if not is_known:
        shown = repr(curvature) if isinstance(curvature, str) else describe(curvature)
        raise ExgradError(f"curvature is {shown}. Pass 'ekfac', an EKFAC, or None for plain inner products.")
    if isinstance(curvature, EKFAC) and isinstance(train, GradientStore):
        raise ExgradError(
            "An EKFAC cannot be applied to sketches, which have a curvature of their own. Leave curvature= out, or "
            "pass the data set as train."
        )
    if damping is not None and not (isinstance(damping, Real) and 0 < float(damping) < math.inf):
        raise ExgradError(
            f"damping={damping!r} cannot be used: a Fisher is singular without it. Pass a positive number, or leave "
            "it out for the default, which follows the Fisher's trace."
        )
    if isinstance(queries, GradientStore):
        raise ExgradError(
            "queries is a GradientStore, but only train may be one. Pass the queries as a data set."
        )
    require_count(options.max_bytes, "max_bytes")


def _require_same_question(
    queries: Runner, names: list[str], train: object, options: InfluenceOptions, ranks: Ranks
) -> None:
    if ranks.size == 1:
        return
    asked = fingerprint((batch.inputs, batch.targets) for batch in queries)
    store = repr(train._about) if isinstance(train, GradientStore) else None
    settings = type(options.curvature), options.damping, bool(options.normalize)
    if not ranks.agree(asked, store, *settings, *names):
        raise ExgradError(
            "The ranks differ in their queries, store, curvature, damping, normalize or layers, so their scores "
            "cannot be put together. Only a data set as train is shared out: pass all else the same on every rank."
        )
