"""From examples and labels to findings: choose a model, train it once on all rows, and track that run."""

import math
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from exgrad.checks import require_count
from exgrad.data import Group, Ranks, progress_bar
from exgrad.errors import ExgradError
from exgrad.mislabel.crowd import add_votes, consensus_labels
from exgrad.mislabel.features.duplicates import group_duplicates
from exgrad.mislabel.features.examples import Examples
from exgrad.mislabel.features.pretrained import Encoder
from exgrad.mislabel.findings import Findings
from exgrad.mislabel.labels import Labels
from exgrad.mislabel.report.objections import find_objections
from exgrad.mislabel.signals.blend import Evidence, blend
from exgrad.mislabel.signals.consensus import class_beliefs
from exgrad.mislabel.signals.held_out import VOTERS
from exgrad.mislabel.signals.neighbours import nearest_neighbours
from exgrad.mislabel.tracker import MAX_SEED, Tracker
from exgrad.mislabel.training import saved_run
from exgrad.mislabel.training.learner import Learner, robust_losses
from exgrad.mislabel.training.pilot import Recipe, choose_recipe, steps_per_epoch
from exgrad.mislabel.training.targets import Targets

CHECKPOINTS = 10
_PLAIN_CHECKPOINTS = 2  # the noise can only be estimated, and allowed for, once the model knows something
_CHUNK_SIZE = 1024
_EXPLAINED = 5000  # suspects, at least, for which we find what speaks against the label
_COMPARED = 10  # neighbours among which duplicates are looked for
_TOO_LITTLE_EXPLAINED = 0.05
_IMPLAUSIBLE_RATE = 0.25  # from a model that cannot beat guessing


def examine(
    examples: Examples,
    labels: Labels,
    *,
    seed: int,
    probabilities: Any = None,
    checkpoints: int = CHECKPOINTS,
    explained: int = 0,
    encoder: str | None = None,
    device: str | torch.device = "cpu",
    state_file: Path | None = None,
    progress: bool = False,
    group: Group = None,
) -> Findings:
    """All ranks pass the same data. They share the embedding, the pilot runs and the measuring."""
    require_count(seed, "seed", least=0, most=MAX_SEED)
    require_count(checkpoints, "checkpoints", least=2)
    ranks = Ranks(group)
    progress = progress and ranks.rank == 0
    with ranks.together(), torch.inference_mode(False):
        where = _usable_device(device)
        if probabilities is not None:  # a mistake shows before the long work
            Targets(labels, torch.from_numpy(labels.values)).read_predictions(probabilities)
        cache = saved_run.embeddings_file(state_file) if state_file else None
        embedder = Encoder(encoder, where, ranks, progress, cache) if encoder else None
        plain = examples.features(embedder, seed)
        given = torch.from_numpy(labels.values)
        if not ranks.agree(saved_run.fingerprint(plain[:, :0], given, seed, checkpoints)):
            raise ExgradError("The ranks were given different data or settings. Pass the same on every rank.")
        plain = ranks.from_first(lambda: plain)
        neighbours = nearest_neighbours(plain, min(VOTERS, max(_COMPARED, len(plain) // 20)), seed)
        targets = ranks.from_first(lambda: Targets.of(labels, plain, seed))
        predictions = None if probabilities is None else targets.read_predictions(probabilities)
        voted = labels
        if votes := labels.votes:
            beliefs = ranks.from_first(lambda: class_beliefs(votes, plain, neighbours, predictions, seed))
            labels, winners = consensus_labels(voted, beliefs)
            targets = Targets.of(labels, plain, seed)
            predictions = None if predictions is None else predictions[:, winners]
        key = saved_run.fingerprint(plain, targets.values, seed, checkpoints)
        features, codes = plain.to(where), targets.values.to(where)
        own_file = state_file if ranks.rank == 0 else None
        saved = ranks.from_first(lambda: saved_run.load_run(own_file, key) if own_file else None)
        recipe = (
            saved.recipe
            if saved
            else choose_recipe(features, codes, examples.has_own_columns, seed, ranks, progress)
        )

        with saved_run.restoring(own_file) if saved else nullcontext():
            features = features * recipe.column_weights.to(features)
            learner = Learner(recipe.design, features, codes, len(labels.classes) or 1, seed)
            tracker = Tracker(
                learner.model,
                (features, codes),
                task=labels.task,
                loss=robust_losses if labels.task == "regression" else None,
                class_names=labels.names,
                chunk_size=_CHUNK_SIZE,
                seed=seed,
                group=group,
            )
            done = 0
            if saved and saved.learner:
                learner.load(saved.learner)
                tracker.load_state_dict(saved.tracker)
                done = len(tracker._recorded())
        if own_file and not done:
            saved_run.save_run(own_file, key, recipe, {}, tracker.state_dict())
        del saved

        title = f"Training, resumed after checkpoint {done}" if done else "Training"
        with progress_bar(title, checkpoints, enabled=progress) as advance:
            advance(done)
            for checkpoint in range(done, checkpoints):
                knows_noise = checkpoint >= _PLAIN_CHECKPOINTS and labels.task == "classification"
                pace = _pace(checkpoint, checkpoints, recipe.epochs * steps_per_epoch(len(codes)))
                rate = learner.train(pace, tracker._recorded().noise().transitions if knows_noise else None)
                if ranks.size > 1:
                    learner.load(ranks.from_first(learner.state))
                tracker.record(rate)
                if own_file:
                    saved_run.save_run(own_file, key, recipe, learner.state(), tracker.state_dict())
                advance()

        evidence = Evidence(plain, neighbours, recipe.accuracy, predictions, seed, targets.grain)
        findings = tracker._judged(blend(labels.task, evidence, tracker._recorded()))

    if votes:
        add_votes(findings, voted, beliefs)
    findings.model = f"{recipe.design}, trained for {recipe.epochs} epochs"
    findings.notes += voted.notes + examples.notes
    targets.restore(findings)
    _weigh_accuracy(findings, recipe, alone=predictions is None and not votes)
    nearest = neighbours[:, :_COMPARED].numpy()
    nearly_equal = examples.nearly_equal(plain.numpy(), nearest)
    findings.duplicates = group_duplicates(examples.copies(), nearest, nearly_equal)
    slopes = tracker._recorded().loss_slope_mean * recipe.column_weights
    find_objections(findings, examples, plain.numpy(), slopes.numpy(), max(explained, _EXPLAINED))
    return findings


def _pace(checkpoint: int, checkpoints: int, steps: int) -> list[float]:
    """One checkpoint's part of the learning rates: a short rise, level, and a fall from halfway."""
    each = max(3, math.ceil(steps / checkpoints))
    part = range(checkpoint * each, (checkpoint + 1) * each)
    return [min(1.0, (step + 1) / 10, 2.02 - 2 * step / (checkpoints * each)) for step in part]


def _weigh_accuracy(findings: Findings, recipe: Recipe, *, alone: bool) -> None:
    findings.held_out_rows = recipe.held_out_rows
    if findings.task == "regression":
        findings.held_out_r2 = recipe.accuracy
        if recipe.accuracy < _TOO_LITTLE_EXPLAINED:
            findings.notes.insert(
                0,
                f"On {recipe.held_out_rows:,} held-out rows the model explains little of the labels (R² of "
                f"{recipe.accuracy:.2f}). The suspects may be no more than unusual values.",
            )
        return
    findings.held_out_accuracy = recipe.accuracy
    error = math.sqrt(recipe.majority_share * (1 - recipe.majority_share) / recipe.held_out_rows)
    if recipe.accuracy > recipe.majority_share + 2 * error:
        if not findings.flagged.any():
            findings.notes.append(
                "No label stands out, but the estimated rate is only a lower bound: errors that a rule, a "
                "model or a habit makes consistently look right. An audit of a sample measures the real rate."
            )
        return
    advice = "Treat the suspects and the noise rate with doubt."
    if alone and (findings.noise_rate or 0) > _IMPLAUSIBLE_RATE:
        findings.flagged[:], findings.suggested = False, findings.labels
        advice = "The noise rate measures only that the features say little, so no row is flagged."
    findings.notes.insert(
        0,
        f"On {recipe.held_out_rows:,} held-out rows the model ({recipe.accuracy:.0%} right) does not clearly "
        f"beat always naming the commonest label ({recipe.majority_share:.0%}). {advice}",
    )


def _usable_device(name: str | torch.device) -> torch.device:
    try:
        return torch.zeros(1, device=name).cpu().to(name).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise ExgradError(
            f"The device {str(name)!r} cannot be used: {str(error).splitlines()[0]}. Use 'cpu', or a GPU "
            "that torch sees."
        ) from error
