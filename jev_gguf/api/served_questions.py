"""Server-side questions, from `--questions` and from `jev-gguf learn`. A request refers to them by id."""

from collections.abc import Mapping
from typing import Any

from jev_gguf.errors import JevError, RequestError
from jev_gguf.inference.scoring.registry import ReadoutConfig
from jev_gguf.schema import systemone
from jev_gguf.schema.request import Request, as_body, parse_questions
from jev_gguf.schema.unknown_fields import UnknownFields, format_names
from jev_gguf.schema.validation import truncate_key


class ServedQuestions:
    def __init__(self, file_questions: Mapping[str, Any], readout_config: ReadoutConfig) -> None:
        """Merge the --questions file's `file_questions` with the questions that have a fitted linear probe.

        Raises RequestError if the model does not support one of `file_questions`.
        """
        questions = parse_questions(dict(file_questions)) if file_questions else ()
        readout_config.compiler.validate_request(Request("", questions))
        linear_probes = readout_config.linear_probes
        # A question that was edited and refitted has several probes with the same id; the last one takes precedence.
        learned_by_id = {probe.question.id: probe.question for probe in linear_probes.probes} if linear_probes else {}
        matched_ids = [question.id for question in questions if linear_probes and linear_probes.find(question)]
        conflicting_ids = [
            question.id for question in questions if question.id in learned_by_id and question.id not in matched_ids
        ]
        if conflicting_ids:
            raise JevError(
                f"question {format_names(conflicting_ids)} differs between --questions and --calibration. "
                "Remove it from --questions, change its id, or rerun `jev-gguf learn`"
            )
        learned_only_bodies = {
            question_id: as_body(question)
            for question_id, question in learned_by_id.items()
            if question_id not in file_questions
        }
        self.bodies = {**file_questions, **learned_only_bodies}  # by question id: the question's JSON object
        self.learned_ids = [*matched_ids, *learned_only_bodies]  # the questions that have a linear probe

    def resolve_question_ids(self, body: Any) -> Any:
        """Replace each question id in a /v1/systemone body with its question. `questions` defaults to all of them."""
        if not isinstance(body, dict):
            return body
        requested = body.get("questions")
        if requested is None and self.bodies:
            # Reject a misspelled `questions` key, which would otherwise select every server-side question.
            UnknownFields().check_fields(body, systemone.FIELD_SPEC)
            return body | {"questions": self.bodies}
        if isinstance(requested, list) and requested and all(isinstance(question_id, str) for question_id in requested):
            self._validate_ids(requested)
            return body | {"questions": {question_id: self.bodies[question_id] for question_id in requested}}
        if isinstance(requested, dict):
            ids_by_key = {key: value for key, value in requested.items() if isinstance(value, str)}
            self._validate_ids(list(ids_by_key.values()))
            if resolved := {key: self.bodies[question_id] for key, question_id in ids_by_key.items()}:
                return body | {"questions": requested | resolved}
        return body

    def _validate_ids(self, question_ids: list[str]) -> None:
        for question_id in question_ids:
            if question_id not in self.bodies:
                hint = (
                    f"available ids: {format_names(list(self.bodies))}"
                    if self.bodies
                    else "define server-side questions with `serve --questions`"
                )
                message = f"{truncate_key(question_id)!r} is neither a question object nor a question id on this server"
                raise RequestError(f"{message}; {hint}", param="questions")
        if len(set(question_ids)) < len(question_ids):
            raise RequestError("contains a question id twice; list each id once", param="questions")
