"""Resumes or updates an output that a previous release wrote. `run_record.read_record` upgrades its `.run.json`."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from jev_gguf.common.text_file import TextFile
from jev_gguf.offline.batch.output.digests import NO_ROW_KEY, DigestEntry, DigestWriter, read_digests
from jev_gguf.offline.batch.output.keys import AnswerKeys, RowKeys
from jev_gguf.offline.batch.output.row_formats import RowFormat
from jev_gguf.offline.batch.output.run_record import RunMetadata, hash_questions
from jev_gguf.offline.batch.output.writer import add_missing_digests, iter_written_answers
from jev_gguf.offline.inputs.files.directory import DirectorySource
from jev_gguf.offline.inputs.rows import Body, InputOptions, Row, RowSource
from jev_gguf.offline.inputs.tables.csv_file import CsvFile
from jev_gguf.offline.inputs.tables.table import TableSource
from jev_gguf.schema.identity import ModelIdentity


@dataclass(frozen=True)
class MigratedDigests:
    """Reads a digests file as version 2. A version 1 entry that is not in `entries_by_v1_key` matches no row."""

    entries_by_v1_key: dict[str, DigestEntry] = field(default_factory=dict)
    has_valid_keys: bool = True  # False if the questions hashed into the version 1 row keys are unknown

    def read_entries(self, path: Path) -> Iterator[DigestEntry]:
        for entry in read_digests(path):
            migrated = self.entries_by_v1_key.get(entry.row_key) if entry.is_version_1 else None
            yield migrated._replace(record_digest=entry.record_digest) if migrated else entry


def migrate_output(
    output_path: Path,
    row_format: RowFormat,
    previous_run: RunMetadata,
    iter_rows: Callable[[], Iterator[Row]],
    row_keys: RowKeys,
    load_model_keys: Callable[[], tuple[ModelIdentity, AnswerKeys]],
) -> MigratedDigests:
    """Prepare an output for --update: create its digests file if it has none, and re-key version 1 entries.

    A version 1 row key hashes the row with its questions, and there are no answer keys. This computes each input row's
    version 1 and version 2 keys, and derives its answer keys from the model recorded in `previous_run`.
    `load_model_keys` loads the model, and is called only if there are version 1 entries.
    """
    # An existing digests file is not extended: an output row without an entry was probably added by a user.
    if not any(read_digests(output_path)):
        with closing(DigestWriter(output_path, 0)) as digest_writer:
            add_missing_digests(output_path, row_format, digest_writer, 0)
    if not any(entry.is_version_1 for entry in read_digests(output_path)):
        return MigratedDigests()

    identity, answer_keys = load_model_keys()
    questions = _infer_recorded_questions(output_path, row_format, previous_run, answer_keys.questions)
    if hash_questions(questions) != previous_run["questions"]:
        return MigratedDigests(has_valid_keys=False)
    recorded_keys: AnswerKeys = replace(
        answer_keys,
        questions=questions,
        checksum=previous_run.get("checksum", identity.checksum),
        debias=previous_run.get("debias") or identity.debias,
        with_text=False,
    )
    if previous_run["fingerprint"] != identity.fingerprint:
        recorded_keys = replace(recorded_keys, base_fingerprint=previous_run["fingerprint"], learned_digests={})
    entries = {}
    for row in iter_rows():
        row_key = row_keys.compute_key(row).digest
        if row_key != NO_ROW_KEY:
            v1_key = row_keys.compute_key(row, questions or row_keys.load_questions(row)).digest
            entries[v1_key] = DigestEntry(row_key, answer_keys=tuple(recorded_keys.compute_keys(row).values()))
    return MigratedDigests(entries)


def select_compatible_source(
    source: RowSource, input_path: Path, input_options: InputOptions, previous_run: RunMetadata, *, updating: bool
) -> RowSource:
    """Return a source that reads the input as the release that wrote `previous_run` did.

    Releases without support for text documents skipped them in a directory, and parsed one passed as the input as CSV.
    If `updating` is true, the skipped files are included.
    """
    skipped_suffixes = previous_run.get("unread_suffixes", ())
    if skipped_suffixes and input_path.is_dir() and not updating:
        return DirectorySource(input_path, input_options, skipped_suffixes)
    if input_path.is_file() and input_path.suffix.lower() in skipped_suffixes and isinstance(source, DirectorySource):
        return TableSource(CsvFile(TextFile(input_path, input_options.encoding)), input_options)
    return source


def _infer_recorded_questions(
    output_path: Path, row_format: RowFormat, previous_run: RunMetadata, questions: Body | None
) -> Body | None:
    """Guess the previous run's questions: `questions` if their hash matches, else the subset answered in the output."""
    if questions is None or hash_questions(questions) == previous_run["questions"]:
        return questions
    answers = next(filter(None, iter_written_answers(output_path, row_format)), {})
    return {question_id: question for question_id, question in questions.items() if question_id in answers}
