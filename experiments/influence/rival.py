"""The scores of kronfluence's EK-FAC."""

import copy
import tempfile

import torch
import torch.nn.functional as F
from kronfluence import Analyzer, ScoreArguments, Task, prepare_model
from torch.utils.data import TensorDataset


class Classification(Task):
    def compute_train_loss(self, batch, model, sample=False):
        logits, targets = model(batch[0]), batch[1]
        if sample:
            targets = torch.multinomial(logits.detach().softmax(1), 1)[:, 0]
        return F.cross_entropy(logits, targets, reduction="sum")

    def compute_measurement(self, batch, model):
        return self.compute_train_loss(batch, model)


def kronfluence_scores(model, train, queries, chunk_size, **settings):
    train, queries, task = TensorDataset(*train), TensorDataset(*queries), Classification()
    with tempfile.TemporaryDirectory() as folder:
        prepared = prepare_model(copy.deepcopy(model), task)
        analyzer = Analyzer("mnist", prepared, task, cpu=True, disable_tqdm=True, output_dir=folder)
        analyzer.fit_all_factors("ekfac", train, per_device_batch_size=chunk_size)
        analyzer.compute_pairwise_scores(
            "scores",
            "ekfac",
            queries,
            train,
            per_device_query_batch_size=len(queries),
            per_device_train_batch_size=chunk_size,
            score_args=ScoreArguments(**settings),
        )
        return analyzer.load_pairwise_scores("scores")["all_modules"].clone()
