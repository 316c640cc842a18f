"""Logs the distribution of a batch's answers per question, which exposes a model that ignores its input."""

import logging
from collections import Counter
from pathlib import Path

from jev_gguf.offline.batch.output.columns import find_top_option, is_score_answer
from jev_gguf.offline.batch.output.row_formats import RowFormat
from jev_gguf.offline.batch.output.writer import iter_written_answers
from jev_gguf.offline.inputs.rows import Body
from jev_gguf.schema.validation import truncate_key

log = logging.getLogger(__name__)

MAX_QUESTIONS = 20  # to log; rows may define their own questions, so the number of question ids is unbounded
MAX_LOGGED_OPTIONS = 10
MIN_ANSWERS_TO_WARN = 20
DOMINANT_OPTION_SHARE = 0.95


def log_answer_distribution(output_path: Path, row_format: RowFormat) -> None:
    """Log how often each option is the top answer in the finished output, including rows from previous runs."""
    counts: dict[str, Counter[str]] = {}
    has_more_questions = False
    for answers in iter_written_answers(output_path, row_format):
        for question_id, answer in answers.items():
            if question_id in counts or len(counts) < MAX_QUESTIONS:
                counts.setdefault(question_id, Counter())[_format_top_option(answer)] += 1
            else:
                has_more_questions = True
    for question_id, option_counts in counts.items():
        _log_option_counts(truncate_key(question_id), option_counts)
    if has_more_questions:
        log.info("Only the first %d questions are summarized.", MAX_QUESTIONS)


def _format_top_option(answer: Body) -> str:
    option = find_top_option(answer)
    return f"level {option}" if is_score_answer(answer) else truncate_key(option)


def _log_option_counts(question_id: str, option_counts: Counter[str]) -> None:
    answer_count = option_counts.total()
    top_options = option_counts.most_common(MAX_LOGGED_OPTIONS)
    shares = [f"{option} {count / answer_count:.0%}" for option, count in top_options]
    if len(option_counts) > len(top_options):
        shares.append(f"and {len(option_counts) - len(top_options)} more")
    log.info("Answers to %r: %s", question_id, ", ".join(shares))
    option, count = top_options[0]
    if answer_count >= MIN_ANSWERS_TO_WARN and count >= DOMINANT_OPTION_SHARE * answer_count:
        log.warning(
            "%d of the %d answers to %r are %r. Unless the rows really are that uniform, the model does not follow "
            "the question; label some rows and run `jev-gguf eval`",
            *(count, answer_count, question_id, option),
        )
