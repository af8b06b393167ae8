"""Columns that tell of the labelling and not of the example: who labelled it, when, how fast, in which task."""

import re
from collections.abc import Iterable
from typing import Any

_WHO = r"(annotator|rater|labell?er|grader|turker)"
# The names of Label Studio, Prodigy, doccano, Mechanical Turk, Toloka and Appen, and those that people choose.
_ALWAYS = re.compile(
    rf"({_WHO}|annotation|session|assignment)_?(id|name|email)|{_WHO}|worker_?id|hit_?id|(input|task)_hash|view_id"
    r"|(annotated|labell?ed|rated|completed)_(at|by|on)|(created|updated)_at|(annotation|labell?ing)_\w*time|assignment_\w+"
    r"|annotation_approver"
)
_COMMON_ELSEWHERE = {"created_at", "updated_at", "session_id"}
# These describe the example in some data, as the lead time does a hotel's booking.
_IN_AN_EXPORT = re.compile(
    r"(\w+_)?id|worker|user|coder|reviewer|timestamp|time|date|duration|seconds|secs|time_(spent|taken)\w*|\w+_(at|by)"
    r"|(lead|work|start|end|submit|accept|creation|response|elapsed|approval|rejection|auto_approval)_?time\w*"
    r"|\w*approval_(rate|delay\w*)|agreement|confidence|trust|was_cancelled|ground_truth|reviews|history|project"
)
_OF_PRODIGY = re.compile(
    r"answer|options|config\w*|meta_\w+|spans|tokens|score|priority|flagged|versions|sessions|accept"
)
_ANNOTATOR = re.compile(
    rf"(\w+_)?({_WHO}|worker|coder|judge|reviewer|user|session)(_?(id|name|email))?|completed_by"
)


def _words(name: Any) -> str:
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name))).strip("_").lower()


def bookkeeping(names: Iterable[Any], *, of_votes: bool = False) -> list[Any]:
    words = {name: _words(name) for name in names}
    sure = {word for word in words.values() if _ALWAYS.fullmatch(word)}
    is_export = of_votes or bool(sure - _COMMON_ELSEWHERE) or (bool(sure) and "lead_time" in words)
    patterns = [_ALWAYS] + [_IN_AN_EXPORT] * is_export + [_OF_PRODIGY] * ("input_hash" in sure)
    found = {name for name, word in words.items() if any(pattern.fullmatch(word) for pattern in patterns)}
    found |= {name for name in words if is_export and str(name).startswith("_")}
    if {"id", "Comments"} <= words.keys() and words.keys() & {"text", "filename"}:  # doccano's
        found |= {"Comments", "entities", "relations"}
    return [name for name in words if name in found]


def names_an_annotator(name: Any) -> bool:
    return bool(_ANNOTATOR.fullmatch(_words(name)))
