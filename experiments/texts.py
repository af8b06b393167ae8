"""Real English texts that need no download, and the pretrained model that reads them."""

import re
from pydoc_data.topics import topics

import torch

from experiments import quick

DISTILGPT2, END = "distilbert/distilgpt2", "<|endoftext|>"


def sentences():
    """The distinct sentences of Python's language reference, as `help()` shows it, in a fixed random order."""
    paragraphs = [block for name in sorted(topics) for block in topics[name].split("\n\n")]
    prose = [" ".join(block.split()) for block in paragraphs if block.lstrip()[:1].isalpha()]
    found = (sentence for paragraph in prose for sentence in re.split(r"(?<=\.) (?=[A-Z])", paragraph))
    distinct = [text for text in dict.fromkeys(found) if len(text) > 12 and text[-1] in ".:"]
    return [distinct[at] for at in torch.randperm(len(distinct), generator=torch.Generator().manual_seed(0))]


def distilgpt2(kind="AutoModelForCausalLM", **options):
    """With --quick, a tiny GPT-2 with random weights."""
    import transformers

    if not quick.ON:
        return getattr(transformers, kind).from_pretrained(DISTILGPT2, **options)
    sizes = {"vocab_size": 256, "n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 0, "eos_token_id": 0}
    return getattr(transformers, kind).from_config(transformers.GPT2Config(**sizes, **options))


def distilgpt2_tokenizer():
    """With --quick, one that knows only the printable letters."""
    import transformers

    if not quick.ON:
        return transformers.AutoTokenizer.from_pretrained(DISTILGPT2, pad_token=END)
    letters = [END, *map(chr, range(33, 127))]
    return transformers.GPT2Tokenizer({letter: at for at, letter in enumerate(letters)}, [], pad_token=END)
