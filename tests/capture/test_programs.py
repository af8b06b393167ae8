"""A quick, seeded share of the random programs."""

import pytest

from tests.support import oracle
from tests.support.programs import (
    FIRST_ROUTING_SEED,
    Program,
    check_cached_plans,
    check_first_order,
    check_hessian_diagonals,
    failure,
)

FIRST_SEEDS = [
    (check, start)
    for check in (check_first_order, check_hessian_diagonals)
    for start in (0, FIRST_ROUTING_SEED)
]
FURTHER_SEEDS = [(check_first_order, start) for start in range(50, 300, 50)] + [(check_hessian_diagonals, 50)]
FURTHER_SEEDS += [(check_first_order, FIRST_ROUTING_SEED + start) for start in range(50, 200, 50)]


@pytest.mark.parametrize(
    ("check", "start"),
    [
        *FIRST_SEEDS,
        (check_cached_plans, 300),
        *(pytest.param(*more, marks=pytest.mark.exhaustive) for more in FURTHER_SEEDS),
    ],
)
def test_random_programs(device, check, start):
    reports = [report for seed in range(start, start + 50) if (report := failure(seed, check, device))]
    if reports:
        pytest.fail("\n".join(reports), pytrace=False)


@pytest.mark.parametrize("seed", [608, 1300])
def test_programs_that_a_long_run_found_wrong(device, seed):
    assert not failure(seed, check_first_order, device)


def test_hessians_whose_shared_gradient_is_not_contiguous(device):
    assert not failure(11346, check_hessian_diagonals, device)


def test_programs_mix_examples_only_when_they_say_so():
    mixed = 0
    for seed in [*range(100), *range(FIRST_ROUTING_SEED, FIRST_ROUTING_SEED + 100)]:
        program = Program(seed, differentiable_input=True)
        reached = oracle.loop(program.losses, program.scope["h0"])[0] != 0
        mixes = any((row & (program.owners["h0"] != i)).any() for i, row in enumerate(reached))
        assert program.mixing or not mixes, f"seed {seed}\n{program}"
        mixed += mixes
    assert mixed > 20
