"""Fine-tunes pretrained distilgpt2 through Hugging Face's Trainer, with ExactAdaGrad and the monitor.

python -m experiments.training.fine_tuning
"""

import tempfile
from pathlib import Path

import torch
import transformers

import exgrad
from exgrad.optim import ExactAdaGrad
from exgrad.sharpness import Monitor
from experiments import quick
from experiments.texts import distilgpt2, distilgpt2_tokenizer, sentences

STEPS = quick.either(40, 3)
BATCH_SIZE, TOKENS, HELD_OUT = 8, 24, 64
PANEL = quick.folder(Path(__file__).parents[2] / "docs" / "images") / "monitor-panel.png"


def main():
    model = distilgpt2()
    tokenizer = distilgpt2_tokenizer()
    texts = sentences()[: HELD_OUT + STEPS * BATCH_SIZE]
    rows = [
        {**tokenizer(text, truncation=True, max_length=TOKENS), "row": at} for at, text in enumerate(texts)
    ]
    optimizer, monitor = ExactAdaGrad(model.parameters(), lr=1e-4), Monitor(model, horizon=80)

    class PerExampleTrainer(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels, numbers = inputs.pop("labels"), inputs.pop("row")
            outputs = model(**inputs)
            losses = exgrad.losses.causal_lm(outputs.logits, labels)
            monitor.observe(losses, numbers)
            loss = optimizer.reduce(losses)
            return (loss, outputs) if return_outputs else loss

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=BATCH_SIZE,
            max_steps=STEPS,
            max_grad_norm=0,
            save_strategy="no",
            remove_unused_columns=False,
            prediction_loss_only=True,
            disable_tqdm=True,
        )
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        trainer = PerExampleTrainer(
            model, arguments, collator, rows[HELD_OUT:], rows[:HELD_OUT], optimizers=(optimizer, None)
        )
        trainer.model_accepts_loss_kwargs = False
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        print(f"held-out loss: {before:.3f} before, {trainer.evaluate()['eval_loss']:.3f} after")
    history = monitor.history()
    print(history[["loss", "noise_scale", "agreement", "norm/median", "norm/max"]].iloc[::8].round(3))
    print("largest gradient:", texts[int(history.loc[history["norm/max"].idxmax(), "largest_row/1"])])
    monitor.plot().savefig(PANEL, dpi=85)


if __name__ == "__main__":
    quick.parser(__doc__).parse_args()
    torch.manual_seed(0)
    main()
