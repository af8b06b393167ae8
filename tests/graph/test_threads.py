"""A call neither sees nor changes what other threads do meanwhile, and an interrupt leaves nothing behind."""

import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import exgrad
from tests.support import oracle
from tests.support.checks import any_speed
from tests.support.oracle import assert_close


def meanwhile(tensor, work):
    """Has another thread do `work` from start to end, in the middle of this thread's first pass through `tensor`."""
    own, results = threading.get_ident(), []

    def hook(_):
        if threading.get_ident() == own and not results:
            with ThreadPoolExecutor(1) as pool:
                results.append(pool.submit(work).result(timeout=60))

    tensor.register_hook(hook)
    return results


def two_heads(k, mix=lambda h: h):
    m = k.chain(nn.Linear(k.d, 6), nn.LayerNorm(6), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 2))
    first = m[0](k.vectors())
    hidden = m[1:4](mix(first))
    return m, first, hidden, m[4](hidden).square().unbind(1)


MIXES = {"fast": lambda h: h, "loop": lambda h: nn.functional.batch_norm(h, None, None, training=True)}


@pytest.mark.parametrize("mix", MIXES)
def test_another_threads_call_on_the_same_graph(k, mix):
    m, first, _, heads = two_heads(k, MIXES[mix])
    expected = [oracle.loop(head, m) for head in heads]
    with any_speed():
        theirs = meanwhile(first, lambda: exgrad.grad(heads[1], m))
        assert_close(exgrad.grad(heads[0], m), expected[0], 1e-9)
    assert_close(theirs[0], expected[1], 1e-9)


def test_many_calls_in_two_threads_at_once(k):
    m, _, hidden, heads = two_heads(k)
    expected = [oracle.loop(head, m) for head in heads]
    traces = [oracle.hessians(head, m).diagonal(dim1=1, dim2=2).sum(1) for head in heads]
    hidden.retain_grad()
    m[0].weight.register_hook(hook := lambda grad: 3 * grad)
    filters, interval = list(warnings.filters), sys.getswitchinterval()

    def work(number):
        for _ in range(30):
            assert_close(exgrad.grad(heads[number], m), expected[number], 1e-9)
        assert_close(exgrad.hessians(heads[number], m).trace(), traces[number], 1e-8)

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(work, (0, 1)))
    finally:
        sys.setswitchinterval(interval)
    assert hidden.grad is None and list(m[0].weight._backward_hooks.values()) == [hook]
    assert warnings.filters == filters


@pytest.mark.parametrize("mix", MIXES)
def test_another_threads_backward_keeps_its_hooks_and_retained_gradients(k, mix):
    m, first, hidden, heads = two_heads(k, MIXES[mix])
    expected = oracle.loop(heads[0], m)
    by_weight, by_hidden = torch.autograd.grad(heads[1].sum(), (m[0].weight, hidden), retain_graph=True)
    m[0].weight.register_hook(lambda grad: 3 * grad)
    hidden.retain_grad()
    meanwhile(first, lambda: heads[1].sum().backward(retain_graph=True))
    with any_speed():
        assert_close(exgrad.grad(heads[0], m), expected, 1e-9)
    torch.testing.assert_close([m[0].weight.grad, hidden.grad], [3 * by_weight, by_hidden])


def test_a_batch_norm_that_trains_in_another_thread(k):
    m, first, _, heads = two_heads(k)
    norm, batch = k.adopt(nn.BatchNorm1d(k.d)), k.vectors()
    expected = 0.9 * norm.running_mean + 0.1 * batch.mean(0)
    meanwhile(first, lambda: norm(batch))
    exgrad.gradients(heads[0], m)
    assert norm.num_batches_tracked == 1
    torch.testing.assert_close(norm.running_mean, expected)


def test_an_lstm_leaves_the_flags_of_other_threads_alone(device):
    lstm, seen = nn.LSTM(3, 4, device=device), set()
    losses = lstm(torch.randn(6, 5, 3, device=device))[0].sum((0, 2))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: seen.add(torch.backends.mkldnn.enabled) or t, lambda t: t
    ):
        exgrad.gradients(losses, lstm, create_graph=True)
    assert seen == {True}


def modes():
    return (
        *(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")),
        *(torch._C._is_multithreading_enabled(), torch._C._functorch.get_dynamic_layer_stack_depth()),
        *(list(warnings.filters), dict(nn.modules.module._global_forward_pre_hooks)),
        torch._C._len_torch_function_stack(),
        # Either makes every later backward pass share its checkpoints' recomputed tensors with all the others.
        *(torch._C._current_graph_task_id(), getattr(torch._C, "_get_graph_exec_group", lambda: None)()),
    )


STATEFUL = "/exgrad/graph/", "/capture.py"


def lines_run(call, interrupt_at=None):
    """How many lines `call` runs where exgrad touches torch's state. At one of them it gets a KeyboardInterrupt."""
    count = 0

    def trace(frame, event, _):
        nonlocal count
        if not any(part in frame.f_code.co_filename for part in STATEFUL):
            return None
        count += 1
        if count == interrupt_at:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    return count


# It may land in a dying generator.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("call", "step"),
    [(exgrad.gradients, 3), (exgrad.check, 7), (lambda *given: exgrad.hessians(*given).trace(), 41)],
    ids=["gradients", "check", "hessians"],
)
def test_an_interrupt_at_any_line_leaves_nothing_behind(call, step):
    torch.manual_seed(0)
    m = nn.Sequential(nn.Linear(1, 2, bias=False), nn.BatchNorm1d(2, affine=False))
    hidden = checkpoint(m, torch.randn(2, 1), use_reentrant=False)
    losses = hidden.exp().sum(1)
    (plain,) = torch.autograd.grad(losses[0], m[0].weight, retain_graph=True)
    m[0].weight.register_hook(hook := lambda grad: 3 * grad)
    hidden.retain_grad()
    with any_speed():
        call(losses, m)
        before, lines = modes(), lines_run(lambda: call(losses, m))
        assert lines > 100 * step
        for line in range(1, lines, step):
            batches, hidden.grad = int(m[1].num_batches_tracked), None
            lines_run(lambda: call(losses, m), line)
            assert (modes(), hidden.grad, int(m[1].num_batches_tracked)) == (before, None, batches), line
            assert list(m[0].weight._backward_hooks.values()) == [hook], line
            if line % 10 == 0:
                torch.testing.assert_close(
                    torch.autograd.grad(losses[0], m[0].weight, retain_graph=True)[0], 3 * plain
                )


def test_a_tensor_may_be_freed_while_the_first_call_looks_for_retained_gradients():
    """As another thread may do. Before torch 2.10, what is left of one that only torch held raises at every use."""
    program = """
import gc, torch, exgrad
holder, objects = torch.ones(2, requires_grad=True), gc.get_objects
holder.grad = torch.ones(2)
def objects_then_free():
    found, holder.grad = objects(), None
    return found
gc.get_objects = objects_then_free
assert exgrad.gradients(3 * holder, holder).norms().tolist() == [3, 3] and holder.grad is None
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_importing_changes_nothing_in_torch_and_allocates_nothing():
    program = """
import gc, torch
before, made, scans = dict(vars(torch.Tensor)), [], []
class Watch(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        made.append(function)
        return function(*args, **(kwargs or {}))
objects, gc.get_objects = gc.get_objects, lambda: scans.append(1) or objects()
weight = torch.ones(2, requires_grad=True)
hidden = weight * torch.ones(3, 2)
hidden.retain_grad()
with Watch():
    import exgrad
assert dict(vars(torch.Tensor)) == before and not made and not scans, (made, scans)
exgrad.gradients(hidden.square().sum(1), weight)
assert hidden.grad is None
"""
    subprocess.run([sys.executable, "-c", program], check=True)
