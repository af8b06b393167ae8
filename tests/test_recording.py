"""A replay gives what the recorded code would give, or says that it cannot."""

import weakref

import numpy as np
import pytest
import torch

from exgrad.recording import Deviation, Recorder, Replay, fact, one_step


def record(function, *inputs, objects=()):
    recorder = Recorder(objects)
    recorder.feed(*inputs)
    return recorder.finish(recorder.watch(function, *objects, *inputs))


def replay(recording, *inputs, objects=()):
    run = Replay(recording, objects)
    run.feed(*inputs)
    return run.result()


def test_a_replay_makes_the_torch_calls_and_runs_none_of_the_code():
    runs = []

    def code(x, pair):
        runs.append(1)
        first, second = (x @ pair[0].mT).split(2, dim=1)
        first[0] = x.shape[1]
        return {"sum": torch.stack([first, second]).sum(0, keepdim=True), 3: (pair[1][..., :1], None)}

    early, late = ((torch.randn(3, 5), (torch.randn(4, 5), torch.randn(2))) for _ in range(2))
    recording = record(code, *early)
    found = replay(recording, *late)
    assert len(runs) == 1
    torch.testing.assert_close(found, code(*late), rtol=0, atol=0)


X = torch.tensor([[1.0, 0.0], [2.0, 2.0]])
DEVIATIONS = {
    "a branch on a value": (lambda x: x + 1 if x.sum() > 0 else x - 1, -X),
    "a number": (lambda x: x / x.max().item(), 2 * X),
    "a list of numbers": (lambda x: x * len(set(x.flatten().tolist())), X.sign()),
    "how many are not zero": (lambda x: x * len(x.nonzero()), X + 1),
    "how many a mask picks": (lambda x: x * len(x[x > 1].exp()), X + 1),
    "how many differ": (lambda x: x * x.unique().numel(), X.sign()),
    "the shape": (lambda x: x * len(x), X[:1]),
    "the strides": (lambda x: x.contiguous().mul(2), X.mT),
    "the dtype": (lambda x: x * 2, X.double()),
    "a tensor that has become None": (lambda x: x, None),
    "a view": (lambda x: x * (x._base is None), X[:]),
    "a change in place": (lambda x: x * x._version, X.clone().mul_(1)),
    "an error": (torch.linalg.inv, 0 * X),
}


@pytest.mark.parametrize("name", DEVIATIONS)
def test_whatever_the_code_learned_is_checked(name):
    code, other = DEVIATIONS[name]
    recording = record(code, X.clone())
    torch.testing.assert_close(replay(recording, X.clone()), code(X.clone()))
    with pytest.raises(Deviation):
        replay(recording, other)


def test_one_tensor_that_has_become_two_is_noticed():
    recording = record(lambda x, y: x.square() if x is y else x * y, X, X)
    with pytest.raises(Deviation):
        replay(recording, X, X + 1)
    recording = record(torch.mul, objects=[X, X])
    torch.testing.assert_close(replay(recording, objects=[y := X + 1, y]), y * y)
    with pytest.raises(Deviation):
        replay(recording, objects=[X, X + 1])


def test_more_or_fewer_feeds_than_were_recorded_deviate():
    recording = record(torch.exp, X)
    with pytest.raises(Deviation):
        Replay(recording).result()
    (run := Replay(recording)).feed(X)
    with pytest.raises(Deviation):
        run.feed(X)


def after_an_error(x):
    try:
        return x.view(3)
    except RuntimeError:
        return x


def in_another_mode(x):
    with torch.no_grad():
        return x + 1


UNRECORDABLE = {
    "a tensor from elsewhere": lambda x: x + X,
    "the shape of one": lambda x: x * len(X),
    "returning one": lambda x: X,
    "an array": lambda x: x + torch.tensor(np.ones(2)),
    "values that leave as an array": lambda x: x * int(x.numpy().sum()),
    "a generator": lambda x: x + torch.rand(2, generator=torch.Generator().manual_seed(0)),
    "a sparse tensor": lambda x: x.to_sparse(),
    "an error that is caught": after_an_error,
    "grad mode": in_another_mode,
}


@pytest.mark.parametrize("name", UNRECORDABLE)
def test_code_that_looks_elsewhere_runs_and_is_not_recorded(name):
    code, recorder, x = UNRECORDABLE[name], Recorder(), X.clone()
    recorder.feed(x)
    result = recorder.watch(code, x)
    torch.testing.assert_close(result, code(x))
    assert recorder.finish(result) is None


def test_a_step_runs_anew_and_a_fact_is_asked_once_at_the_first_feed():
    log = []

    class Layer:
        def __init__(self, scale, shift):
            self._scale, self._shift = scale, shift

        @fact
        def scale(self):
            log.append("scale")
            return self._scale

        @one_step
        def shifted(self, x):
            log.append("shifted")
            return torch.from_numpy(x.numpy() + self._shift)

    recorder = Recorder([layer := Layer(2, 1)])
    recorder.feed(), recorder.feed(X)
    recording = recorder.finish(recorder.watch(lambda: layer.shifted(X) * layer.scale() * layer.scale()))
    log.clear()
    (run := Replay(recording, [Layer(2, 5)])).feed()
    assert log == ["scale"]
    run.feed(X)
    assert log == ["scale", "shifted"]
    torch.testing.assert_close(run.result(), 4 * (X + 5))
    with pytest.raises(Deviation):
        Replay(recording, [Layer(3, 5)]).feed()


def test_scratch_memory_is_freed_at_its_last_use():
    seen = []
    note = one_step(lambda x: seen.append(weakref.ref(x)))
    is_freed = one_step(lambda: seen[-1]() is None)

    def code(x):
        note(x + 1)
        return is_freed()

    assert replay(record(code, X), X) is True


def test_an_error_ends_the_watching():
    with pytest.raises(ZeroDivisionError):
        record(lambda x: x.exp() + 1 / 0, X)
    assert Recorder.watching() is None
