"""The zoo's Hessians and Gauss-Newton matrices, against dense ones."""

import re

import pytest
import torch

import exgrad
from tests.support import oracle
from tests.support.checks import (
    any_speed,
    check_curvature,
    check_every_curvature_quantity,
    curvature,
    dense_matrices,
)
from tests.zoo import CASES, select

# In float32 these take other kernels, or stand for a whole family.
ALSO_IN_FLOAT32 = [
    *("mlp_deep_tanh", "cnn", "resnet_in_eval_mode", "tied_head", "norm_layer", "encoder_layer_batch_first"),
    *("recurrent_lstm_batch_first", "recurrent_lstm_no_bias", "recurrent_lstm_stacked_bidirectional"),
    *("lstm_final_state_only_cell", "learned_initial_state_lstm", "packed_unsorted_lstm", "gpt2_eval"),
]
RUNS = [(name, CASES[name].dtypes[0]) for name in select(lambda case: case.curvature)]
RUNS += [(name, torch.float32) for name in ALSO_IN_FLOAT32]
# Dense Hessians of these take seconds each, so one of each kind stands for the rest.
SLOW = re.compile("recurrent|packed|lstm|transformer|coder_layer|gpt2|bert|t5|llama|vit")
STANDING_IN = {
    *("recurrent_lstm_batch_first", "recurrent_gru_batch_first", "packed_unsorted_rnn"),
    *("encoder_layer_batch_first", "llama"),
}
assert set(CASES) >= STANDING_IN
RUNS = [
    pytest.param(
        name, dtype, marks=[pytest.mark.exhaustive] * bool(SLOW.search(name) and name not in STANDING_IN)
    )
    for name, dtype in RUNS
]


def compare(name, kind, check, batch_size, dtype, device, **options):
    case = CASES[name]
    run = case.build(batch_size, dtype, device, **options)
    dense = dense_matrices(kind, *case.build(batch_size, dtype, device, primitive=True, **options))
    try:
        with any_speed():
            check(curvature(kind, *run), dense, run.model, case.rounds_to or dtype)
    except exgrad.ExgradError:
        if kind not in case.may_refuse:
            raise


@pytest.mark.parametrize("kind", ["hessians", "gauss_newton"])
@pytest.mark.parametrize(("name", "dtype"), RUNS, ids=lambda value: str(value).removeprefix("torch."))
@pytest.mark.one_in(2)
def test_every_quantity(name, dtype, kind, device):
    def check(h, dense, model, precision):
        tolerances = oracle.DIRECT_CURVATURE[precision], oracle.ITERATIVE_CURVATURE[precision]
        check_every_curvature_quantity(h, dense, model, *tolerances)

    compare(name, kind, check, 3, dtype, device)


@pytest.mark.parametrize("kind", ["hessians", "gauss_newton"])
@pytest.mark.parametrize(
    "batch", [{"batch_size": 1}, {"batch_size": 4, "coincide": True}], ids=["one", "square"]
)
@pytest.mark.parametrize(
    "name",
    [
        "mlp_tanh",
        "bare_weight_on_the_left",
        "time_major",
        "position_table_embedded",
        "conv_1d",
        "tied_head",
        "rows_permuted",
    ],
)
def test_batch_sizes_that_hide_mistakes(name, batch, kind, device):
    def check(h, dense, model, precision):
        check_curvature(h, dense, model, oracle.DIRECT_CURVATURE[precision])

    compare(name, kind, check, dtype=torch.float64, device=device, **batch)
