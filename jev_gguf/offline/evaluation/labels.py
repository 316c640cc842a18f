"""Resolve a user-written label to an option index."""

import re

from jev_gguf.common.names import normalize_name
from jev_gguf.errors import RequestError
from jev_gguf.offline.inputs.rows import Body, Row
from jev_gguf.schema.request import Question, parse_questions

_YES_LABELS, _NO_LABELS = ("yes", "y", "true", "t", "1"), ("no", "n", "false", "f", "0")
_NOUL_LABEL_INDEXES = dict.fromkeys(_YES_LABELS, 0) | dict.fromkeys(_NO_LABELS, 1)


def load_labeled_request(row: Row) -> tuple[Body, list[tuple[Question, int]]]:
    """Return the row's request restricted to its labeled questions, and a (question, label index) pair for each."""
    body = row.load()
    questions = {question.id: question for question in parse_questions(body["questions"])}
    labels = {}
    for name, label in row.labels.items():
        question_index = _match_name(name, list(questions))
        if question_index is None:
            raise RequestError(f"there is a label for {name!r}, but no such question")
        if isinstance(label, list) and len(label) > 1:
            raise RequestError(f"the row has several labels for {name!r}; use one noul question per label")
        if isinstance(label, list):  # doccano and Label Studio export a list of zero or one labels
            label = next(iter(label), None)
        if label is not None and str(label).strip():
            question = list(questions.values())[question_index]
            labels[question.id] = (question, find_option_index(question, label))
    if not labels:
        raise RequestError("the row has no label")
    return body | {"questions": {name: body["questions"][name] for name in labels}}, list(labels.values())


def find_option_index(question: Question, label: object) -> int:
    raw_label = str(label).strip()
    text = re.sub(r"^(\d+)([.,]0+)?([Ee]\+0+)?$", r"\1", raw_label)  # a spreadsheet or pandas writes 2 as 2.0 or 2E+00
    names = list(question.names)
    if question.type == "noul":
        index, names = _NOUL_LABEL_INDEXES.get(normalize_name(text)), ["true", "false"]
    elif question.type == "score":
        levels = [str(option.description) for option in question.options]
        # If the levels are named 1 to 5, the label 3 means the level named 3, not index 3.
        names = levels if all(level.isdecimal() for level in levels) else names
        index = _match_name(text, levels)
        index = _match_name(text, names) if index is None else index
    else:
        index = _match_name(raw_label if raw_label in names else text, names)
    if index is None:
        valid_names = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
        raise RequestError(
            f"the label {raw_label[:60]!r} is not an answer to {question.id!r}; use one of {valid_names}"
        )
    return index


def _match_name(text: str, names: list[str]) -> int | None:
    if text in names:
        return names.index(text)
    matches = [index for index, name in enumerate(names) if normalize_name(name) == normalize_name(text)]
    return matches[0] if len(matches) == 1 else None
