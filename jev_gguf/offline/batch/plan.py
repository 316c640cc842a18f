"""Resolves a batch's options into a validated plan: its input, output, reusable answers and backend."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from jev_gguf.offline.backends.base import Backend, BackendConfig
from jev_gguf.offline.batch.combine import CombineRule
from jev_gguf.offline.batch.output import run_record, update
from jev_gguf.offline.batch.output.data_loss import check_dropped_questions
from jev_gguf.offline.batch.output.keys import AnswerKeys, RowKeys
from jev_gguf.offline.batch.output.migration import MigratedDigests, migrate_output, select_compatible_source
from jev_gguf.offline.batch.output.paths import get_staging_path, is_workbook_path
from jev_gguf.offline.batch.output.row_formats import RowFormat, choose_row_format
from jev_gguf.offline.batch.output.run_record import RunMetadata
from jev_gguf.offline.batch.output.writer import OutputWriter, lock_output
from jev_gguf.offline.batch.review import Reviewer
from jev_gguf.offline.batch.workbook.layout import WorkbookLayout
from jev_gguf.offline.batch.workbook.output import WorkbookOutput
from jev_gguf.offline.inputs.readers import count_rows, create_reader
from jev_gguf.offline.inputs.rows import InputOptions, ParentRowSource, Row, RowSource
from jev_gguf.offline.inputs.windows.text_windows import TextSplitter

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BatchOptions:
    input_path: Path
    input_options: InputOptions
    output_path: Path
    backend_config: BackendConfig
    reviewer: Reviewer | None
    combine: CombineRule | None
    updating: bool  # --update
    allow_loss: bool


@dataclass(frozen=True)
class BatchFiles:
    """The opened input and the locked output: the part of a plan that needs no model."""

    source: RowSource
    row_format: RowFormat
    workbook: WorkbookOutput | None  # None unless the output is .xlsx
    previous_run: RunMetadata | None  # the existing output's run record (.run.json), or None if it has no rows
    metadata: RunMetadata  # the new run record's fields that do not depend on the model


@dataclass(frozen=True)
class BatchModel:
    backend: Backend
    readout: str | None  # a non-default scoring method, if the existing output or the thresholds file requires one
    answer_keys: AnswerKeys
    metadata: RunMetadata  # the new run record's fields that depend on the model


@dataclass(frozen=True)
class BatchPlan:
    options: BatchOptions
    files: BatchFiles
    model: BatchModel
    iter_parts: Callable[[], Iterator[Row]]  # one row per request; --combine merges several into one output row
    row_count: int  # of the finished output
    row_keys: RowKeys
    writer: OutputWriter  # writes to the staging file if `previous_answers` is set, and otherwise to the output
    previous_answers: update.PreviousAnswers | None  # None unless an existing output is being updated
    previous_digests: MigratedDigests

    @property
    def metadata(self) -> RunMetadata:
        return self.files.metadata | self.model.metadata


def resolve_plan(options: BatchOptions, stack: ExitStack) -> BatchPlan:
    """Validate the input, the output and the model. `stack` takes ownership of the output lock and the backend.

    Model loading is slow, so it comes last, unless splitting texts by tokens or `migrate_output` needs it sooner.
    """
    output_path = options.output_path
    options = replace(options, input_options=run_record.apply_recorded_frames(output_path, options.input_options))
    files = _open_files(options, stack)
    load_model_once = cache(lambda: _load_model(options, files, stack))

    windows = options.input_options.windows
    splitter = None
    if windows.tokens:
        splitter = TextSplitter(windows.tokens, windows.overlap_tokens, load_model_once().backend.count_tokens)

    def iter_parts() -> Iterator[Row]:
        return splitter.split_rows(files.source.iter_rows()) if splitter else files.source.iter_rows()

    def iter_output_rows() -> Iterator[Row]:
        return ParentRowSource(files.source).iter_rows() if options.combine else iter_parts()

    row_count = count_rows(options.input_path, iter_output_rows())
    if files.workbook:
        files.workbook.check_size(row_count)
    row_keys = RowKeys(options.input_options, bool(options.combine))

    previous_answers, previous_digests = None, MigratedDigests()
    if options.updating and files.previous_run is not None:
        previous_digests = migrate_output(
            output_path,
            files.row_format,
            files.previous_run,
            iter_output_rows,
            row_keys,
            lambda: (load_model_once().backend.identity, load_model_once().answer_keys),
        )
        update.archive_staging_file(output_path)
        previous_answers = update.PreviousAnswers(output_path, files.row_format, previous_digests.read_entries)
    writer_path = get_staging_path(output_path) if previous_answers else output_path
    writer = OutputWriter(writer_path, files.row_format, iter_output_rows, row_keys)
    model = load_model_once()
    return BatchPlan(options, files, model, iter_parts, row_count, row_keys, writer, previous_answers, previous_digests)


def _open_files(options: BatchOptions, stack: ExitStack) -> BatchFiles:
    """Open the input, lock the output, and compare the options with the previous run record."""
    input_options, output_path, reviewer = options.input_options, options.output_path, options.reviewer
    source = create_reader(options.input_path, input_options)
    if reviewer and input_options.questions:
        reviewer.check_questions(input_options.questions)
    with_review, is_combined = bool(reviewer), bool(options.combine)
    layout = None
    row_format: RowFormat
    if is_workbook_path(output_path):
        layout = WorkbookLayout(source, input_options, with_review, is_combined)
        row_format = layout.row_format
    else:
        row_format = choose_row_format(output_path, source, input_options, with_review, is_combined)

    stack.enter_context(lock_output(output_path))
    update.finish_interrupted_commit(output_path, row_format)
    previous_run = run_record.read_record_for_writing(output_path)
    workbook = WorkbookOutput(output_path, layout, is_new=previous_run is None) if layout else None
    if previous_run:
        source = select_compatible_source(
            source, options.input_path, input_options, previous_run, updating=options.updating
        )
    thresholds_digest = reviewer.compute_digest() if reviewer else None
    metadata = run_record.build_run_metadata(source.compute_digest(), input_options, thresholds_digest, options.combine)
    if previous_run:
        _reject_changed_metadata(options, previous_run, metadata)
        if input_options.questions and not options.allow_loss:
            check_dropped_questions(output_path, previous_run.get("question_ids", ()), input_options.questions)
    else:
        update.discard_staging_files(output_path)
    return BatchFiles(source, row_format, workbook, previous_run, metadata)


def _load_model(options: BatchOptions, files: BatchFiles, stack: ExitStack) -> BatchModel:
    """Open the backend, and validate its model against the thresholds and the previous run record."""
    backend = stack.enter_context(options.backend_config.open())
    identity, previous_run, reviewer = backend.identity, files.previous_run, options.reviewer
    debias = options.backend_config.debias

    stored_fingerprint = previous_run.get("fingerprint") if previous_run else reviewer and reviewer.fingerprint
    applies_probes = options.updating and identity.learned_digests  # only the default readout applies linear probes
    readout = identity.find_readout(stored_fingerprint) if stored_fingerprint and not applies_probes else None
    if readout:
        reason = f"{options.output_path} was started" if previous_run else "the thresholds were measured"
        log.info("Using the %s readout, which %s with", readout, reason)

    fingerprint = identity.readout_fingerprints[readout] if readout else identity.fingerprint
    metadata = {"model": identity.name, "fingerprint": fingerprint, "checksum": identity.checksum, "debias": debias}
    if reviewer:
        reviewer.check_model(identity, fingerprint, debias)
    if previous_run:
        _reject_changed_metadata(options, previous_run, metadata)

    answer_keys = AnswerKeys(
        options.input_options.questions,
        fingerprint if readout else identity.base_fingerprint,
        identity.checksum,
        debias or identity.debias,
        {} if readout else identity.learned_digests,
        with_text=bool(options.combine) and options.input_options.keep_text,
    )
    return BatchModel(backend, readout, answer_keys, metadata)


def _reject_changed_metadata(options: BatchOptions, previous_run: RunMetadata, metadata: RunMetadata) -> None:
    changed_keys = run_record.find_changed_keys(previous_run, metadata)
    run_record.reject_changes(options.output_path, previous_run, changed_keys, updating=options.updating)
