"""Each reading is that of one real step of the optimizer, however the loop or the trainer cuts the batches."""

import math
from functools import partial

import pytest
import torch
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader

from exgrad import ExgradError
from exgrad.optim import ExactAdam
from exgrad.sharpness import Monitor
from tests.optim.problems import batches, forward, network
from tests.support import oracle
from tests.zoo import CASES

EPOCH, ACCUMULATION = batches(4, 3), 3  # so each epoch ends with a step of one batch
WINDOWS = [EPOCH[:3], EPOCH[3:]] * 2


def truth(model, window):
    """What a step's readings must hold, from dense matrices."""
    losses = forward(model, [torch.cat(parts) for parts in zip(*window, strict=True)])[0]
    return {
        "examples": len(losses),
        "loss": losses.mean().item(),
        "norm/max": oracle.flatten(oracle.loop(losses, model)).norm(dim=1).max().item(),
        "sharpness": torch.linalg.eigvalsh(oracle.hessians(losses, model).mean(0))[-1].item(),
    }


def assert_rows(monitor, expected, steps=range(4)):
    history = monitor.history()
    assert history["step"].tolist() == list(steps)
    for row, step in zip(history.to_dict("records"), steps, strict=True):
        assert {key: row[key] for key in expected[step]} == approx(expected[step], rel=2e-3)


def by_hand(model, optimizer):
    for parameter in model.parameters():
        parameter.data -= 0.3 * parameter.grad


ENDS = {
    "a step": lambda _, optimizer: optimizer.step(),
    "an update by hand": by_hand,
    "a skipped step": lambda *_: None,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("clearing", ["to None", "to zero", "after the forward pass"])
@pytest.mark.parametrize("end", ENDS)
def test_a_shorter_step_gets_its_own_reading(end, clearing):
    model, expected, logged = network(), [], []
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    monitor = Monitor(model, accumulation=ACCUMULATION, sharpness_every=1, optimizer=optimizer)
    for number, window in enumerate(WINDOWS):
        optimizer.param_groups[0]["lr"] = 0.3 / (1 + number)
        expected.append(truth(model, window) | {"stability_bound": 2 * (1 + number) / 0.3})
        for at, batch in enumerate(window):
            readings = monitor.observe(losses := forward(model, batch)[0])
            if clearing == "after the forward pass" and at == 0:
                optimizer.zero_grad()
            (losses.mean() / ACCUMULATION).backward()
        ENDS[end](model, optimizer)
        logged.append(readings.get("examples"))
        if clearing != "after the forward pass" or number == 3:
            optimizer.zero_grad(set_to_none=clearing != "to zero")
    assert_rows(monitor, expected)
    assert end != "a step" or logged == [9, 3, 9, 3]


@pytest.mark.parametrize("every", [2, 3])
def test_steps_that_are_not_measured_are_counted_right(every):
    model, expected = network(), []
    optimizer = ExactAdam(model.parameters(), lr=0.05)
    monitor = Monitor(model, accumulation=ACCUMULATION, every=every, sharpness_every=every)
    for number, window in enumerate(WINDOWS):
        expected.append(truth(model, window))
        for batch in window:
            assert monitor.will_measure == (number % every == 0)
            monitor.observe(losses := forward(model, batch)[0])
            (optimizer.reduce(losses) / len(window)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_rows(monitor, expected, range(0, 4, every))


def test_weights_that_the_forward_pass_changes_end_no_step():
    model = nn.Sequential(nn.Embedding(4, 3, max_norm=0.1), nn.Linear(3, 1))
    monitor = Monitor(model, accumulation=4)
    for row in range(4):
        monitor.observe(losses := model(torch.tensor([row])))
        losses.sum().backward()
    assert monitor.history()["examples"].tolist() == [4]


class Recorded(nn.Module):
    """It notes the truth of each step at its first batch."""

    def __init__(self):
        super().__init__()
        self.network, self.expected, self.calls = network(), [], 0
        self.monitor = Monitor(self.network, accumulation=ACCUMULATION, sharpness_every=1)

    def forward(self, inputs, labels):
        if self.calls % 4 in (0, 3):
            self.expected.append(truth(self.network, WINDOWS[len(self.expected)]))
        self.calls += 1
        self.monitor.observe(losses := forward(self.network, (inputs, labels))[0])
        return {"loss": losses.mean()}


@pytest.mark.filterwarnings("ignore:.*(num_workers|deprecated)")
def test_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Recorded()

        def training_step(self, batch):
            return self.model(*batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.3)

    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2, accumulate_grad_batches=ACCUMULATION, **quiet
    )
    trainer.fit(module := Module(), DataLoader(EPOCH, None))
    assert_rows(module.model.monitor, module.model.expected)


def test_hugging_face(tmp_path):
    from transformers import Trainer, TrainingArguments

    class InOrder(Trainer):
        def get_train_dataloader(self):
            return DataLoader([{"inputs": x, "labels": y} for x, y in EPOCH], None)

    options = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "warmup_steps": 1}
    arguments = TrainingArguments(
        str(tmp_path),
        num_train_epochs=2,
        gradient_accumulation_steps=ACCUMULATION,
        learning_rate=0.05,
        **options,
    )
    InOrder(model := Recorded(), arguments).train()
    assert_rows(model.monitor, model.expected)


@pytest.mark.parametrize(
    "name", ["gpt2_train", "checkpointed", "batch_norm_training_in_a_cnn", "recurrent_lstm_batch_first"]
)
def test_a_hessian_outlives_its_backward_pass_and_the_weights(name):
    (model, losses, _), (twin, plain, _) = CASES[name].build(3), CASES[name].build(3)
    expected = Monitor(twin, sharpness_every=1).observe(plain)["sharpness"]
    monitor = Monitor(model, accumulation=2, sharpness_every=1)
    readings = monitor.observe(losses)
    losses.mean().backward()
    torch.optim.SGD(model.parameters(), 1).step()
    assert readings["sharpness"] == approx(expected, rel=1e-5)


def test_a_step_whose_hessian_cannot_fit_is_refused_at_its_first_batch():
    model = network()
    with pytest.raises(ExgradError, match="whole step"):
        Monitor(model, accumulation=10**12, sharpness_every=1).observe(forward(model, EPOCH[0])[0])


def test_losses_that_get_no_backward_pass_are_measured_before_the_optimizer_moves():
    model = network()
    monitor, expected = Monitor(model), truth(model, EPOCH[:1])
    readings = monitor.observe(forward(model, EPOCH[0])[0])
    forward(model, EPOCH[1])[0].mean().backward()
    torch.optim.SGD(model.parameters(), 1).step()
    assert readings["norm/max"] == approx(expected["norm/max"])


def test_nothing_is_measured_at_weights_that_were_overwritten():
    model = network()
    monitor = Monitor(model)
    with pytest.warns(UserWarning, match="left out one batch") as caught:
        for batch in EPOCH:
            monitor.observe(forward(model, batch)[0])
            model[3].weight.data *= 2
    assert len(caught) == 1 and list(map(math.isnan, monitor.history()["noise"])) == [
        True,
        False,
        False,
        False,
    ]


def test_only_the_measured_steps_of_a_compiled_loop_run_eagerly():
    compiled_runs = []

    def backend(graph, _):
        return lambda *inputs: compiled_runs.append(1) or graph(*inputs)

    model, expected = network(), []
    compiled = torch.compile(partial(forward, model), backend=backend)
    monitor, optimizer = Monitor(model, every=3, sharpness_every=3), torch.optim.SGD(model.parameters(), 0.3)
    for batch in EPOCH:
        expected.append(truth(model, [batch]))
        with torch.compiler.set_stance("force_eager" if monitor.will_measure else "default"):
            losses = compiled(batch)[0]
        monitor.observe(losses)
        losses.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert len(compiled_runs) == 2
    assert_rows(monitor, expected, [0, 3])
