"""A recording gives what the code would, or says that it cannot."""

import weakref

import numpy as np
import pytest
import torch

from exgrad.recording import Deviation, Memo, atomic, spoil


def counted(function):
    def counting(inputs):
        counting.calls += 1
        return function(*inputs)

    counting.calls = 0
    return counting


def recorded(function, *inputs):
    memo, code = Memo(), counted(function)
    for _ in range(2):
        memo.call(code, inputs)
    return memo, code


def numbers(*shape, start=0):
    return torch.arange(start, start + np.prod(shape), dtype=torch.float64).view(shape)


def views_and_writes(a, b):
    out = torch.zeros(4, 3, dtype=a.dtype)
    out[1:3].mT.add_(a.narrow(1, 1, 2))
    out.flatten()[::5].mul_(b[1, 2])
    torch.mul(a[0, :3], 2, out=out[3])
    least, most = torch.aminmax(a.mT.reshape(-1))
    return {1: [out, out.unfold(0, 2, 1)], "rest": (least + most, b.permute(1, 0).unsqueeze(0), None, 2.5)}


def test_a_rerun_equals_the_code_on_new_values_at_other_offsets():
    memo, code = recorded(views_and_writes, numbers(3, 4), numbers(2, 3))
    fresh = numbers(5, 4, start=7)[2:], numbers(3, 3, start=-4)[1:]
    actual, expected = memo.call(code, fresh), views_and_writes(*fresh)
    assert code.calls == 2
    assert actual["rest"][2:] == (None, 2.5)
    torch.testing.assert_close([actual[1], actual["rest"][:2]], [expected[1], expected["rest"][:2]])


@pytest.mark.parametrize(
    "other",
    [numbers(3, 2), numbers(3, 2).mT, numbers(2, 3).float(), numbers(2, 3).requires_grad_(),
     numbers(2, 3).to("meta"), numbers(2, 3).to_sparse(), None],
    ids=["shape", "stride", "dtype", "graph", "device", "layout", "no tensor"],
)  # fmt: skip
def test_an_unlike_input_is_a_deviation(other):
    memo, code = recorded(lambda a: a.reshape(-1) + 1, numbers(2, 3))
    with pytest.raises(Deviation):
        memo.call(code, [other])


@pytest.mark.parametrize(
    "function",
    [lambda a: a if a.sum() > 0 else -a, lambda a: a * len((a > 0).nonzero()), lambda a: a * int(a[0]),
     lambda a: a[a > 0].flip(0)[1:], lambda a: a.narrow(0, (a[0] > 0).long(), 1), lambda a: a[(a[0] > 0).long()]],
    ids=["branch", "length", "number", "view of a selection", "start", "index"],
)  # fmt: skip
def test_what_depends_on_values_is_right_or_a_deviation(function):
    memo, code = recorded(function, numbers(4, start=1))
    other = numbers(4, start=-2)
    try:
        actual = memo.call(code, [other])
    except Deviation:
        actual = memo.call(code, [other])
    torch.testing.assert_close(actual, function(other))


def test_inputs_that_were_one_object_may_later_differ():
    same = numbers(3)
    memo, code = recorded(lambda a, b: a - 2 * b, same, same)
    torch.testing.assert_close(memo.call(code, [same, same + 1]), -same - 2)
    assert code.calls == 2


def test_an_atomic_function_runs_each_time_and_its_result_is_checked():
    settings = {"scale": 2.0, "shift": numbers(3)}
    read = atomic(lambda name: settings[name])
    memo, code = recorded(lambda a: a * read("scale") + read("shift"), numbers(3))
    settings["shift"] = numbers(3, start=5)
    torch.testing.assert_close(memo.call(code, [numbers(3)]), 3 * numbers(3) + 5)
    assert code.calls == 2
    settings["scale"] = 3.0
    with pytest.raises(Deviation):
        memo.call(code, [numbers(3)])


OUTSIDE = numbers(3)


@pytest.mark.parametrize(
    "function",
    [lambda a: a + OUTSIDE, lambda a: torch.from_numpy(a.numpy() + 1), lambda a: spoil() or a + 1],
    ids=["a tensor from elsewhere", "numpy", "said so"],
)
def test_code_that_cannot_be_recorded_keeps_running(function):
    memo, code = recorded(function, numbers(3))
    torch.testing.assert_close(memo.call(code, [numbers(3, start=9)]), function(numbers(3, start=9)))
    assert code.calls == 3


def test_scratch_is_freed_after_its_last_use_when_recording_and_when_rerun():
    held = []
    note = atomic(lambda tensor: held.append(weakref.ref(tensor)))
    is_freed = atomic(lambda: held[-1]() is None)

    def function(a):
        scratch = a + 1
        note(scratch)
        total = scratch.sum()
        del scratch
        return total, is_freed()

    memo, code = Memo(), counted(function)
    assert [memo.call(code, [numbers(3)])[1] for _ in range(3)] == [True] * 3
    assert (code.calls, len(held)) == (2, 3)


def test_code_that_keeps_deviating_is_recorded_ever_more_rarely():
    memo, code, deviations = Memo(), counted(lambda a: a * int(a[0])), 0
    for start in range(500):
        try:
            memo.call(code, [numbers(3, start=start)])
        except Deviation:
            deviations += 1
    assert 2 <= deviations <= 4
