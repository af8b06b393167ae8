"""Columns that tell of the labelling and not of the example: who labelled it, when, how fast, in which task."""

import re
from collections.abc import Iterable
from typing import Any

_WHO = r"(annotator|rater|labell?er|grader|turker)"
# The names of Label Studio, Prodigy, doccano, Mechanical Turk, Toloka and Appen, and those that people choose.
_ALWAYS = re.compile(
    rf"({_WHO}|annotation|session|assignment)_?(id|name|email)|{_WHO}|worker_?id|hit_?id|(input|task)_hash|view_id"
    r"|(annotated|labell?ed|rated|completed)_(at|by|on)|(created|updated)_at|(annotation|labell?ing)_\w*time|assignment_\w+"
)
# These describe the example in some data, as the lead time does a hotel's booking.
_IN_AN_EXPORT = re.compile(
    r"(\w+_)?id|worker|user|coder|reviewer|timestamp|time|date|duration|seconds|secs|time_(spent|taken)\w*|\w+_(at|by)"
    r"|(lead|work|start|end|submit|accept|creation|response|elapsed|approval|rejection|auto_approval)_?time\w*"
    r"|\w*approval_(rate|delay\w*)|agreement|confidence|trust|was_cancelled|ground_truth|reviews|project"
)
_OF_PRODIGY = re.compile(r"answer|options|config\w*|meta_\w+|spans|tokens|score|priority|flagged")
_ANNOTATOR = re.compile(
    rf"(\w+_)?({_WHO}|worker|coder|judge|reviewer|user|session)(_?(id|name|email))?|completed_by"
)


def _words(name: Any) -> str:
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name))).strip("_").lower()


def bookkeeping(names: Iterable[Any], *, of_votes: bool = False) -> list[Any]:
    words = {name: _words(name) for name in names}
    found = [name for name, word in words.items() if _ALWAYS.fullmatch(word)]
    kinds = {words[name] for name in found}
    is_export = (
        of_votes or kinds - {"created_at", "updated_at", "session_id"} or (found and "lead_time" in words)
    )
    patterns = [_IN_AN_EXPORT] * bool(is_export) + [_OF_PRODIGY] * ("input_hash" in kinds)
    return [
        name
        for name, word in words.items()
        if name in found
        or any(pattern.fullmatch(word) for pattern in patterns)
        or (is_export and str(name)[0] == "_")
    ]


def names_an_annotator(name: Any) -> bool:
    return bool(_ANNOTATOR.fullmatch(_words(name)))
