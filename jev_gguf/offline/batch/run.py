"""Runs a batch: resolves its plan, then answers and writes every remaining row."""

import logging
from contextlib import ExitStack, closing
from pathlib import Path

from jev_gguf.common.files import create_backup
from jev_gguf.common.progress import track_progress
from jev_gguf.errors import JevError
from jev_gguf.offline.backends.base import BackendConfig
from jev_gguf.offline.batch.combine import CombineRule
from jev_gguf.offline.batch.distribution import MAX_QUESTIONS, log_answer_distribution
from jev_gguf.offline.batch.executor import BatchExecutor
from jev_gguf.offline.batch.output import run_record, update
from jev_gguf.offline.batch.output.data_loss import check_data_loss
from jev_gguf.offline.batch.output.paths import get_staging_path
from jev_gguf.offline.batch.plan import BatchOptions, BatchPlan, resolve_plan
from jev_gguf.offline.batch.review import Reviewer
from jev_gguf.offline.inputs.files.directory import DirectorySource
from jev_gguf.offline.inputs.rows import InputOptions

log = logging.getLogger(__name__)


def run_batch(
    input_path: Path,
    input_options: InputOptions,
    output_path: Path,
    backend_config: BackendConfig,
    reviewer: Reviewer | None = None,
    *,
    combine: CombineRule | None = None,
    updating: bool = False,
    allow_loss: bool = False,
) -> tuple[int, int]:
    """Start, resume or update a batch. Return the number of rows in the output, and how many are error rows."""
    options = BatchOptions(
        input_path, input_options, output_path, backend_config, reviewer, combine, updating, allow_loss
    )
    with ExitStack() as stack:
        plan = resolve_plan(options, stack)
        _execute_plan(plan)
    writer = plan.writer
    if reviewer:
        log.info("%d of %d rows are marked for review", writer.review_count, writer.completed_count)
    return writer.completed_count, writer.error_count


def _execute_plan(plan: BatchPlan) -> None:
    options, files, model = plan.options, plan.files, plan.model
    executor = BatchExecutor(
        model.backend,
        options.backend_config,
        model.readout,
        options.input_options,
        options.combine,
        plan.row_keys,
        model.answer_keys,
        plan.previous_answers,
    )
    _write_remaining_rows(plan, executor)
    input_changed = files.source.compute_digest() != files.metadata["input"]
    # With --update, a directory may change during the run: files may keep arriving, and each stored answer remains
    # valid for the content that is hashed into its row key.
    if input_changed and not (options.updating and isinstance(files.source, DirectorySource)):
        consequence = (
            "was not modified; run --update again"
            if plan.previous_answers
            else "may mix two versions of it; run with --update"
        )
        raise JevError(f"{options.input_path} changed during the run, so {options.output_path} {consequence}")
    if plan.previous_answers:
        _commit_update(plan, executor)
    if files.workbook:
        files.workbook.write()
    if input_changed:
        log.warning("%s changed during the run; the next --update will process the changes", options.input_path)
    log_answer_distribution(options.output_path, files.row_format)


def _write_remaining_rows(plan: BatchPlan, executor: BatchExecutor) -> None:
    writer, workbook, reviewer = plan.writer, plan.files.workbook, plan.options.reviewer
    if writer.completed_count:
        log.info("Resuming: %d of %d rows are already done", writer.completed_count, plan.row_count)
    with (
        writer.open_for_append(plan.metadata | (workbook.get_metadata() if workbook else {})),
        track_progress(
            f"Answering {plan.options.input_path}", row_count=plan.row_count, initial=writer.completed_count
        ) as report_progress,
        closing(executor.iter_results(plan.iter_parts(), writer.completed_count)) as results,
    ):
        if workbook:
            workbook.ensure_exists()
        for task, result in results:
            review = reviewer.review(result) if reviewer else None
            writer.append(task.row, task.row_key, tuple(task.answer_keys.values()), result, review)
            report_progress(writer.completed_count)


def _commit_update(plan: BatchPlan, executor: BatchExecutor) -> None:
    """Check the staging file for data loss, back up the output if necessary, and replace the output."""
    output_path, previous_run, digests = plan.options.output_path, plan.files.previous_run, plan.previous_digests
    assert previous_run
    check_data_loss(
        output_path,
        get_staging_path(output_path),
        plan.files.row_format,
        digests.read_entries,
        executor.reused_row_keys,
        has_generated_ids=all(row.has_generated_id for row in plan.files.source.iter_rows()),
        # With --combine, the row key includes the row id. A generated id is a row number, which changes on a move.
        has_stable_keys=digests.has_valid_keys and not plan.options.combine,
        allow_loss=plan.options.allow_loss,
    )
    for question_id, row_count in executor.recomputed_counts.most_common(MAX_QUESTIONS):
        log.info(
            "%r is new or changed, or its model changed, so it was computed for %d reused rows.", question_id, row_count
        )
    # Back up answers from different weights, because --model may have been omitted by mistake.
    if "checksum" in run_record.find_changed_keys(previous_run, plan.metadata):
        create_backup(
            output_path, f"contains answers from {previous_run['model']}, whose weights differ from this model's"
        )
    elif not digests.has_valid_keys:
        create_backup(output_path, "answers questions that its run record does not list")
    update.commit_staging_file(output_path)
