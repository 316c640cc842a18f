"""The questions file: a request's `questions` object, as JSON or YAML."""

from pathlib import Path
from typing import Any

from jev_gguf.common.json_yaml import load_json_or_yaml
from jev_gguf.common.names import normalize_name
from jev_gguf.errors import JevError, RequestError
from jev_gguf.schema.request import parse_questions

_FIELDS = ("type", "instructions", "criteria")
# A noul is a yes/no question. The keys of its `criteria` are "true" and "false".
_NOUL_KEY_ALIASES = {"true": "true", "yes": "true", "false": "false", "no": "false"}


def load_questions(path: Path) -> dict[str, Any]:
    data = load_json_or_yaml(path, verbatim=True)
    try:
        if not isinstance(data, dict) or not data:
            raise ValueError("expected question ids, each with its type, instructions and criteria")
        # A complete request body is also accepted, unless "questions" is itself a question id.
        nested_questions = next((value for key, value in data.items() if normalize_name(key) == "questions"), None)
        if isinstance(nested_questions, dict) and all(isinstance(value, dict) for value in nested_questions.values()):
            data = nested_questions
        questions = {question_id: _normalize_question(question_id, question) for question_id, question in data.items()}
        parse_questions(questions)
    except (ValueError, RequestError, RecursionError) as error:
        raise JevError(f"{path}: {str(error).splitlines()[0]}") from error
    return questions


def _normalize_question(question_id: str, question: object) -> object:
    """Normalize field names and reject unknown ones.

    The HTTP API only warns about most unknown fields, but a typo in this file would affect every row of a batch.
    """
    if not isinstance(question, dict):
        return question
    fields = {normalize_name(key): value for key, value in question.items()}
    if unknown_keys := [key for key in question if normalize_name(key) not in _FIELDS]:
        raise ValueError(
            f"question {question_id!r} has an unknown field {unknown_keys[0]!r}; valid fields: {', '.join(_FIELDS)}"
        )
    if len(fields) < len(question):
        raise ValueError(f"question {question_id!r} has a duplicate field (field names are case-insensitive)")
    if isinstance(fields.get("type"), str):
        fields["type"] = normalize_name(fields["type"])
    criteria = fields.get("criteria")
    if fields.get("type") == "noul" and isinstance(criteria, dict):
        noul_criteria = {_NOUL_KEY_ALIASES.get(normalize_name(key)): value for key, value in criteria.items()}
        if None in noul_criteria or len(noul_criteria) < len(criteria):
            raise ValueError(
                f"question {question_id!r} is a noul, so its criteria keys must be 'true' and 'false', once each"
            )
        fields["criteria"] = noul_criteria
    return {key: fields[key] for key in _FIELDS if key in fields}
