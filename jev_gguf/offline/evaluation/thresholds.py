"""Build the file for `batch --thresholds` from evaluation results."""

import logging

from jev_gguf.offline.batch.review import KIND, QuestionThreshold, ThresholdsFile, hash_question
from jev_gguf.offline.evaluation.collect import EvalResults
from jev_gguf.offline.evaluation.metrics import compute_coverage, group_by_question
from jev_gguf.offline.evaluation.report import format_headline

log = logging.getLogger(__name__)

FILE_SIGNATURE = f'"kind": "{KIND}"'


def build_thresholds_file(results: EvalResults, input_name: str, error_rate: float) -> ThresholdsFile:
    assert results.measured_on
    questions = {}
    for question_id, examples in group_by_question(results.examples).items():
        coverage = compute_coverage(examples, error_rate)
        first_hash, *other_hashes = {hash_question(example.question) for example in examples}
        if other_hashes and coverage.threshold is not None:
            log.warning(
                "%r differs from row to row, so its threshold is applied to any question of that id", question_id
            )
        questions[question_id] = QuestionThreshold(
            threshold=coverage.threshold,
            accepted=coverage.accepted,
            wording=None if other_hashes else first_hash,
        )
    source = f"jev-gguf eval on {input_name}; {format_headline(results)}"
    return ThresholdsFile(source=source, measured_on=results.measured_on, error_rate=error_rate, questions=questions)
