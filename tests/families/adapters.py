"""PEFT's adapters on a small Llama classifier."""

from functools import partial

import torch

from tests.families import tasks
from tests.families.tiny import create

ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
PROMPT = {"num_virtual_tokens": 2}
ADAPTERS = {
    "LoRA": ("LoraConfig", {"target_modules": ["embed_tokens", "q_proj", "up_proj"], "lora_dropout": 0.1}),
    "DoRA": ("LoraConfig", {**ATTENTION, "use_dora": True}),
    "AdaLoRA": ("AdaLoraConfig", {**ATTENTION, "total_step": 10}),
    "LoHa": ("LoHaConfig", ATTENTION),
    "LoKr": ("LoKrConfig", ATTENTION),
    "IA3": ("IA3Config", {}),
    "VeRA": ("VeraConfig", {**ATTENTION, "r": 4}),
    "OFT": ("OFTConfig", {**ATTENTION, "oft_block_size": 4}),
    "prompt tuning": ("PromptTuningConfig", PROMPT),
    "prefix tuning": ("PrefixTuningConfig", PROMPT),
    "P-tuning": ("PromptEncoderConfig", {**PROMPT, "encoder_hidden_size": 8}),
}


def build(kind, options):
    import peft

    config = getattr(peft, kind)(task_type="SEQ_CLS", **options)
    model = peft.get_peft_model(create("LlamaForSequenceClassification"), config).train()
    with torch.no_grad():  # most adapters start at zero
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model, tasks.text_classes(model)


FAMILIES = {name: partial(build, *adapter) for name, adapter in ADAPTERS.items()}
