"""A classifier's labels, and whether they are a reranker's. The plan and the loaders ask here."""

import re
from collections.abc import Mapping
from typing import Any, Literal

_MATCH = r"(is)?(relevant|relevance|related|match|similar|duplicate)"
_YES = re.compile(rf"yes|true|{_MATCH}")
_NO = re.compile(rf"no|false|irrelevant|mismatch|dissimilar|(no|not|non|un){_MATCH}")
_UNNAMED = re.compile(r"(label|class)?\d*")
_SCORE = re.compile(rf"({_MATCH}|similarity|(re)?rank(ing)?)?(score|logit)?")


def labels_refusal(source: str, config: Mapping[str, Any]) -> str | None:
    """Why a model with a classifier's head is no reranker, if its labels say so."""
    names = _names(config)
    match [_plain(name) for name in names]:
        case [only]:
            is_reranker = any(each.fullmatch(only) for each in (_UNNAMED, _YES, _SCORE))
        case [first, second]:
            is_unnamed = _UNNAMED.fullmatch(first) and _UNNAMED.fullmatch(second)
            is_reranker = bool(is_unnamed) or _is_no_yes(first, second) or _is_no_yes(second, first)
        case _:
            is_reranker = False
    if is_reranker:
        return None
    return (
        f"{source} is a classifier: `id2label` in its config.json has {len(names)} labels that "
        f"name classes ({', '.join(names[:4])}). A reranker has one label, or two that are unnamed "
        "or mean irrelevant and relevant. Set `kind: classifier`"
    )


def lists_relevant_first(config: Mapping[str, Any]) -> bool:
    names = [_plain(name) for name in _names(config)]
    return len(names) == 2 and _is_no_yes(names[1], names[0])


def activation_of(config: Mapping[str, Any]) -> Literal["softmax", "sigmoid", "none"]:
    """As transformers' pipeline chooses."""
    problem = config.get("problem_type")
    if problem == "regression":
        return "none"
    is_each_apart = problem == "multi_label_classification" or len(_names(config)) == 1
    return "sigmoid" if is_each_apart else "softmax"


def _names(config: Mapping[str, Any]) -> list[str]:
    if not isinstance(labels := config.get("id2label"), dict):
        return [f"LABEL_{index}" for index in range(min(config.get("num_labels") or 2, 1000))]
    return [str(labels[index]) for index in sorted(labels, key=str)]


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _is_no_yes(first: str, second: str) -> bool:
    return bool(_NO.fullmatch(first) and _YES.fullmatch(second))
