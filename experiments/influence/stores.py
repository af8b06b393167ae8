"""A store of real texts with pretrained distilgpt2, and searches in stores of up to a million rows.

python -m experiments.influence.stores [texts] [search]

Seconds are process time on one thread.
"""

import tempfile
import time

import torch
from torch import nn
from torch.utils.data import DataLoader

import exgrad
from benchmarks.memory import MIB, peak_of
from exgrad import influence
from exgrad.store import GradientStore
from experiments import quick
from experiments.texts import distilgpt2, distilgpt2_tokenizer, sentences

TEXTS = quick.either(2000, 20)
TOKENS, BATCH_SIZE = 20, 20
QUERIES = (
    "An exception is raised when the key is not found.",
    "A class inherits its methods from its base classes.",
)


def seconds_of(function):
    start = time.process_time()
    return function(), time.process_time() - start


def texts():
    import transformers

    model = distilgpt2().eval()
    tokenizer = distilgpt2_tokenizer()

    def loader(some):
        rows = [tokenizer(text, truncation=True, max_length=TOKENS) for text in some]
        return DataLoader(
            rows, BATCH_SIZE, collate_fn=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        )

    def plain(some):
        for batch in loader(some):
            labels = batch.pop("labels")
            exgrad.losses.causal_lm(model(**batch).logits, labels).sum().backward()
            model.zero_grad()

    train, loss = sentences()[:TEXTS], exgrad.losses.causal_lm
    _, before = seconds_of(lambda: plain(train[:100]))
    store, seconds = seconds_of(lambda: GradientStore.build(model, loader(train), loss=loss))
    _, after = seconds_of(lambda: plain(train[-100:]))
    passes = seconds / ((before + after) * len(train) / 200)
    print(f"built in {seconds:.0f} s: {passes:.2f} plain passes, timed on 200 texts")
    found = influence.top(model, store, loader(QUERIES), k=3, loss=loss, curvature=None, normalize=True)
    for query, scores, rows in zip(QUERIES, *found, strict=True):
        print(
            query,
            *(f"{score:.2f} {train[row]}" for score, row in zip(scores, rows, strict=True)),
            sep="\n    ",
        )


def search():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 10))
    queries = torch.randn(100, 16), torch.randint(10, (100,))
    for size in quick.either((100_000, 1_000_000), (200,)):
        with tempfile.TemporaryDirectory() as folder:
            data = torch.randn(size, 16), torch.randint(10, (size,))
            _, building = seconds_of(
                lambda data=data: GradientStore.build(model, data, folder, sketch_dim=512, chunk_size=4096)
            )

            def top():
                return influence.top(model, GradientStore(folder), queries)

            seconds = min(seconds_of(top)[1] for _ in range(2))
            _, peak = peak_of(top, torch.device("cpu"), with_numpy=True)
            print(
                f"{size:,} rows: built in {building:.1f} s, searched in {seconds:.1f} s and {peak / MIB:.0f} MiB",
                flush=True,
            )


if __name__ == "__main__":
    torch.set_num_threads(1)
    quick.run_parts(__doc__, {"texts": texts, "search": search})
