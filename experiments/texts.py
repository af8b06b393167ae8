"""Real English texts that need no download."""

import re
from pydoc_data.topics import topics

import torch


def sentences():
    """The distinct sentences of Python's language reference, as `help()` shows it, in a fixed random order."""
    paragraphs = [block for name in sorted(topics) for block in topics[name].split("\n\n")]
    prose = [" ".join(block.split()) for block in paragraphs if block.lstrip()[:1].isalpha()]
    found = (sentence for paragraph in prose for sentence in re.split(r"(?<=\.) (?=[A-Z])", paragraph))
    distinct = [text for text in dict.fromkeys(found) if len(text) > 12 and text[-1] in ".:"]
    return [distinct[at] for at in torch.randperm(len(distinct), generator=torch.Generator().manual_seed(0))]
