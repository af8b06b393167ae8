"""One small problem through Hugging Face's Trainer, and through `optimizer.backward` on whole batches."""

import torch
import torch.distributed as dist
from torch import nn

import exgrad
from exgrad.optim import ExactAdaGrad

STEPS, SIZE, CLIP = 4, 8, 0.5
IDS = torch.randint(3, 12, (STEPS * SIZE, 5), generator=torch.Generator().manual_seed(0))
LABELS = IDS.masked_fill(torch.arange(5) > 1 + torch.arange(len(IDS))[:, None] % 4, -100)


def language_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 1, "eos_token_id": 2}
    return GPT2LMHeadModel(
        GPT2Config(vocab_size=12, n_positions=5, n_embd=8, n_layer=1, n_head=2, **no_dropout)
    )


def optimizer_for(model):
    return ExactAdaGrad(model.parameters(), lr=0.02, eps=1e-4, group=dist.is_initialized())


def schedule_for(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / STEPS)


def losses_of(model, ids, labels):
    return exgrad.losses.causal_lm(model(input_ids=ids).logits, labels)


def on_whole_batches():
    model = language_model()
    optimizer = optimizer_for(model)
    schedule = schedule_for(optimizer)
    for ids, labels in zip(IDS.split(SIZE), LABELS.split(SIZE), strict=True):
        optimizer.backward(losses_of(model, ids, labels))
        assert nn.utils.clip_grad_norm_(model.parameters(), CLIP) > CLIP
        optimizer.step()
        schedule.step()
    return model.state_dict()


def through_trainer(folder, resume=None, ranks=1, build=optimizer_for):
    from transformers import Trainer, TrainingArguments

    class PerExampleTrainer(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            outputs = model(**inputs)
            loss = getattr(optimizer, "reduce", torch.mean)(exgrad.losses.causal_lm(outputs.logits, labels))
            return (loss, outputs) if return_outputs else loss

        def _get_train_sampler(self, *_):  # the reference needs the order, and transformers 5.0 has no option
            return range(len(data))

    arguments = TrainingArguments(
        str(folder),
        per_device_train_batch_size=SIZE // 2 // ranks,
        gradient_accumulation_steps=2,
        max_steps=STEPS,
        max_grad_norm=CLIP,
        save_steps=2,
        eval_strategy="steps",
        eval_steps=3,
        use_cpu=True,
        disable_tqdm=True,
        ddp_backend="gloo" if ranks > 1 else None,
    )
    model, data = language_model(), [{"input_ids": i, "labels": j} for i, j in zip(IDS, LABELS, strict=True)]
    optimizer = build(model)
    trainer = PerExampleTrainer(
        model, arguments, train_dataset=data, eval_dataset=data[:4], optimizers=(optimizer, None)
    )
    trainer.model_accepts_loss_kwargs = False
    trainer.train(resume and str(folder / resume))
    return model.state_dict()
