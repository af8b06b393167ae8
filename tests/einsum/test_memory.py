"""Large results reuse the memory of earlier ones, and never memory that someone still holds."""

import sys
import tracemalloc

import pytest
import torch

import exgrad
from exgrad.einsum.memory import allocate

MIB = 2**20
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can take idle pages back")


def block(mib):
    return allocate((mib, MIB), torch.uint8, torch.device("cpu"))


@pytest.fixture
def mib_held():
    exgrad.empty_cache()
    tracemalloc.start()
    yield lambda: round(tracemalloc.get_traced_memory()[0] / MIB)
    tracemalloc.stop()


def test_a_freed_block_serves_the_next_result_until_the_cache_is_emptied(mib_held):
    address = block(5).data_ptr()
    assert (block(5).data_ptr(), mib_held()) == (address, 5)
    exgrad.empty_cache()
    assert mib_held() == 0


@pytest.mark.parametrize("hold", [lambda t: t[2:], lambda t: t.numpy()[2:], lambda t: t.detach().mT])
def test_any_view_keeps_its_block(hold):
    held = hold(block(5).fill_(7))
    block(5).fill_(1)
    exgrad.empty_cache()
    assert (held == 7).all()


def test_changing_sizes_keep_no_more_than_was_once_in_use(mib_held):
    for size in [*range(4, 21), *range(19, 3, -1)]:
        block(size)
        assert mib_held() <= 20
