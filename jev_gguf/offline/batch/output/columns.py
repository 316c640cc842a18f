"""The columns of a CSV or workbook output: one per answer field of every question in the input."""

import json
from collections.abc import Iterable, Iterator, Sequence

from jev_gguf.common.names import normalize_name
from jev_gguf.errors import JevError, RequestError
from jev_gguf.offline.batch.review import Review
from jev_gguf.offline.inputs.rows import Body, InputOptions, RowSource
from jev_gguf.schema.request import Question, parse_questions

TEXT_COLUMN = "text"  # the header of the --keep-text column; with --combine, the header is QUESTION_ID.text

# The path of a value in a row's answers: (question id, key), or (question id, "p", option name) for a probability.
type AnswerField = tuple[str, ...]


class Columns:
    def __init__(
        self, source: RowSource, input_options: InputOptions, with_review: bool, is_combined: bool, max_columns: int
    ) -> None:
        """`max_columns` is the column limit of the file format."""
        self.text_headers = [TEXT_COLUMN] if input_options.keep_text and not is_combined else []
        self.status_headers = ["review", "unsure", "error"] if with_review else ["error"]
        fixed_column_count = 1 + len(input_options.keep) + len(self.text_headers) + len(self.status_headers)
        enabled_by_key = {
            "window": is_combined,
            TEXT_COLUMN: is_combined and input_options.keep_text,
            "top": with_review,  # the top option's probability
        }
        extra_keys = [key for key, is_enabled in enabled_by_key.items() if is_enabled]
        answer_fields: dict[AnswerField, None] = {}
        for question in _list_questions(source, input_options):
            answer_fields[question.id, question.type] = None
            if question.type != "noul":
                answer_fields[question.id, "confidence"] = None
            answer_fields |= dict.fromkeys(list_probability_fields(question))
            answer_fields |= {(question.id, key): None for key in extra_keys}
            if fixed_column_count + len(answer_fields) > max_columns:
                raise JevError(
                    f"these questions need more than {max_columns} columns; use an --out that ends with .jsonl"
                )
        self.answer_fields = list(answer_fields)
        self.question_ids = list(dict.fromkeys(question_id for question_id, *_ in answer_fields))
        self.answer_headers = [*map(format_field_header, answer_fields)]
        self.keep_headers = assign_keep_headers(
            input_options.keep, ["id", *self.text_headers, *self.answer_headers, *self.status_headers]
        )

    def build_result_cells(self, answers: Body, review: Review | None, error: str) -> list[object]:
        """Return the cells of the answer fields and the status columns. `answers` are API answers by question id."""
        cells = []
        for question_id, key, *option in self.answer_fields:
            answer = answers.get(question_id, {})
            if review and key == "top":
                answer = {"top": review.max_probabilities.get(question_id, "")}
            cells.append(answer.get("probabilities", {}).get(option[0], "") if option else answer.get(key, ""))
        review_cells = ["yes" if review.needed else "no", ", ".join(review.below_threshold)] if review else []
        return [*cells, *review_cells, error]


def list_probability_fields(question: Question) -> list[AnswerField]:
    if question.type == "noul":
        return [(question.id, "noul")]
    return [(question.id, "p", name) for name in question.names]


def format_field_header(field: AnswerField) -> str:
    return ".".join(field)


def is_score_answer(answer: Body) -> bool:
    """Return whether the question type is `score`. Tests the keys, as an answer parsed from CSV has no `type`."""
    return "noul" not in answer and "choice" not in answer


def find_top_option(answer: Body) -> str:
    """Return the most probable option: "yes" or "no", a choice's option name, or a score's level index."""
    if "noul" in answer:
        return "yes" if answer["noul"] >= 0.5 else "no"
    if "choice" in answer:
        return str(answer["choice"])
    probabilities = answer.get("probabilities", {})
    return str(max(probabilities, key=probabilities.get, default="unknown"))


def format_answer_label(answer: Body) -> str:
    """Return the most probable option, using a score level's name in place of its index if it has one."""
    option = find_top_option(answer)
    name = (answer["legend"][option] or option) if is_score_answer(answer) else option
    return name if isinstance(name, str) else json.dumps(name, ensure_ascii=False)


def assign_keep_headers(keep_columns: Sequence[str], reserved_headers: Sequence[str]) -> dict[str, str]:
    """Map each --keep column to a unique output header. Comparison ignores case, as most table readers do."""
    used_headers = {*map(normalize_name, reserved_headers)}
    headers_by_column = {}
    for column in dict.fromkeys(keep_columns):
        header = column
        while normalize_name(header) in used_headers:
            header = f"input.{header}"
        used_headers.add(normalize_name(header))
        headers_by_column[column] = header
    return headers_by_column


def _list_questions(source: RowSource, input_options: InputOptions) -> Iterable[Question]:
    return parse_questions(input_options.questions) if input_options.questions else _iter_row_questions(source)


def _iter_row_questions(source: RowSource) -> Iterator[Question]:
    for row in source.iter_rows():
        try:
            yield from parse_questions(row.load()["questions"])
        except RequestError:
            continue
