"""The real trainers, with accumulation, clipping, a schedule and a resume, take the steps of `backward`."""

import os

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from exgrad.optim import ExactAdam
from tests.optim.engine.trainers import (
    CLIP,
    IDS,
    LABELS,
    SIZE,
    language_model,
    losses_of,
    on_whole_batches,
    optimizer_for,
    schedule_for,
    through_trainer,
)
from tests.support.ranks import run_on_ranks

DATA = TensorDataset(IDS, LABELS)
HALVES = DATA[: len(DATA) // 2], DATA[len(DATA) // 2 :]


@pytest.fixture(scope="module")
def expected():
    return on_whole_batches()


def assert_equal(actual, expected, tolerance=2e-6):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def loader(half):
    return DataLoader(TensorDataset(*HALVES[half]), SIZE // 2)


def test_hugging_face(expected, tmp_path):
    assert_equal(through_trainer(tmp_path), expected)
    assert_equal(through_trainer(tmp_path, "checkpoint-2"), expected)


def test_the_batch_form_is_torch_s_under_the_trainer_s_clipping(tmp_path):
    ours = through_trainer(tmp_path, build=lambda m: ExactAdam(m.parameters(), eps=1e-4, per_example=False))
    assert_equal(ours, through_trainer(tmp_path, build=lambda m: torch.optim.Adam(m.parameters(), eps=1e-4)))


def trainer_on_a_rank(rank, folder):
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1"
    )
    # Trainer loads any optimizer's state to "cpu:0", a name that torch 2.8 does not know.
    torch.serialization.register_package(15, lambda _: None, lambda storage, _: storage)
    return [through_trainer(folder, resume, ranks=2) for resume in (None, "checkpoint-2")]


@pytest.mark.exhaustive
def test_hugging_face_on_two_ranks(expected, tmp_path):
    first, second = run_on_ranks(trainer_on_a_rank, args=(tmp_path,))
    assert_equal(first, second, 0)
    assert_equal(first, [expected, expected])


@pytest.mark.parametrize("scaled", [False, True])
def test_accelerate(expected, scaled, tmp_path):
    from accelerate import Accelerator

    for half in (0, 1):
        accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), language_model()
        # Accelerate makes a scaler only on an accelerator.
        accelerator.scaler = torch.amp.GradScaler("cpu") if scaled else None
        exact = optimizer_for(model)
        model, optimizer, schedule, batches = accelerator.prepare(
            model, exact, schedule_for(exact), loader(half)
        )
        if half:
            accelerator.load_state(tmp_path)
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(exact.reduce(losses_of(model, *batch)))
                if accelerator.sync_gradients:
                    if scaled:
                        accelerator.scaler.unscale_(exact)
                    accelerator.clip_grad_norm_(model.parameters(), CLIP)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
        accelerator.save_state(tmp_path, safe_serialization=False)
    assert_equal(model.state_dict(), expected)


@pytest.mark.filterwarnings("ignore:.*(num_workers|max_epochs|deprecated)")
@pytest.mark.parametrize("scaled", [False, True])
def test_lightning(expected, scaled, tmp_path):
    import lightning
    from lightning.pytorch.plugins import MixedPrecision

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = language_model()

        def training_step(self, batch):
            return self.optimizers().reduce(losses_of(self.model, *batch))

        validation_step = training_step

        def configure_optimizers(self):
            optimizer = optimizer_for(self.model)
            return [optimizer], [{"scheduler": schedule_for(optimizer), "interval": "step"}]

    for half in (0, 1):
        module = Module()
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=half + 1,
            accumulate_grad_batches=2,
            gradient_clip_val=CLIP,
            plugins=[MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 256))] if scaled else None,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(module, loader(half), loader(0), ckpt_path=tmp_path / "half.ckpt" if half else None)
        trainer.save_checkpoint(tmp_path / "half.ckpt")
    assert_equal(module.model.state_dict(), expected, 1e-3 if scaled else 2e-6)
