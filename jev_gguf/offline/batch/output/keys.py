"""Cache keys for --update: one key for a row's content, and one for each of its questions."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from jev_gguf.errors import RequestError
from jev_gguf.media.sources import MediaAllowlist, MediaReader
from jev_gguf.offline.batch.output.digests import NO_ROW_KEY, compute_digest
from jev_gguf.offline.inputs.rows import Body, InputOptions, Row
from jev_gguf.schema import systemone
from jev_gguf.schema.calibration import compute_question_key
from jev_gguf.schema.request import FrameList, Location, as_body, parse_questions
from jev_gguf.settings import Debias

# The version of the algorithms for PDF text extraction and for text windows with --overlap. It is hashed into the keys
# of affected --combine rows, to invalidate version 1 answers, whose keys include no version.
_TEXT_PARTS_VERSION = 2


class RowKey(NamedTuple):
    digest: str
    covers_media: bool = True  # False if some media could not be hashed: a URL, a server-side path or a missing file


@dataclass(frozen=True)
class RowKeys:
    input_options: InputOptions
    is_combined: bool

    def compute_key(self, row: Row, questions: Body | None = None) -> RowKey:
        """Hash the row's input text and media. The id is excluded unless `is_combined`, so a moved row keeps its key.

        Passing the row's `questions` produces the key used by version 1 of the digests file.
        """
        key = self._compute_content_key(row, questions)
        if not self.is_combined or key.digest == NO_ROW_KEY:
            return key
        # A combined answer's `window` field contains the row's id, and the answer depends on how the row was split.
        values: list[object] = [key.digest, row.id]
        is_pdf_text = self.input_options.as_text and str(row.id).lower().endswith(".pdf")
        if is_pdf_text or (self.input_options.windows.overlap_tokens and not row.media_digest):
            values.append(_TEXT_PARTS_VERSION)
        return key._replace(digest=_hash_values(values))

    def load_questions(self, row: Row) -> Body | None:
        """Return the row's questions, or None if the row is unreadable."""
        try:
            return self.input_options.questions or row.load()["questions"]
        except RequestError:
            return None

    def _compute_content_key(self, row: Row, questions: Body | None) -> RowKey:
        if row.media_digest:
            file_name = str((row.parent_row or row).id)
            id_fragment = str(row.id)[len(file_name) :]  # such as #page=2
            return RowKey(_hash_values([row.media_digest(), Path(file_name).suffix, id_fragment]))
        try:
            body = row.load()
            file_digests = list(_hash_referenced_files(body, self.input_options.media_root))
        except RequestError:
            return RowKey(NO_ROW_KEY)
        digest = _hash_values([body | {"questions": questions}, *filter(None, file_digests)])
        return RowKey(digest, covers_media=None not in file_digests)


@dataclass(frozen=True)
class AnswerKeys:
    """Computes a key per question from the question, the model and its settings.

    Linear probes are hashed per question, so refitting one with `jev-gguf learn` changes only that question's key.
    """

    questions: Body | None  # None if each row defines its own
    base_fingerprint: str  # the model's fingerprint without the linear probes
    checksum: str  # of the model's weights
    debias: Debias
    learned_digests: dict[str, str]  # each linear probe's digest, by `compute_question_key`
    with_text: bool  # whether an answer includes its window's text

    def compute_keys(self, row: Row) -> dict[str, str]:
        """Return the answer keys by question id. The row's key must not be NO_ROW_KEY."""
        body = {} if row.media_digest else row.load()
        keys = self._shared_keys if self.questions else self._hash_questions(body["questions"])
        # A question can reference `media` or `assets` items, which changes where they appear in the other questions'
        # prompts. Each key therefore depends on all the questions.
        if body.get("media") or body.get("assets"):
            joint_digest = _hash_values([*keys.values()])
            return {question_id: _hash_values([key, joint_digest])[:16] for question_id, key in keys.items()}
        return keys

    @cached_property
    def _shared_keys(self) -> dict[str, str]:
        return self._hash_questions(self.questions)

    def _hash_questions(self, questions: Body | None) -> dict[str, str]:
        run_settings = [self.base_fingerprint, self.checksum, self.debias, self.with_text]
        keys = {}
        for question in parse_questions(questions):
            learned_digest = self.learned_digests.get(compute_question_key(question))
            keys[question.id] = _hash_values([question.id, as_body(question), learned_digest, *run_settings])[:16]
        return keys


def _hash_values(values: list[object]) -> str:
    return compute_digest(json.dumps(values).encode())


def _hash_referenced_files(body: Body, media_root: Path | None) -> Iterator[str | None]:
    """Yield the digest of each file that the request references, or None for one that is not readable locally."""
    reader = MediaReader(MediaAllowlist(media_root and media_root.expanduser().resolve()))
    for item in systemone.parse_request(body).request.media:
        for source in item.sources if isinstance(item, FrameList) else (item.source,):
            if isinstance(source.content, Location):
                try:
                    data = reader.read(source)
                except RequestError:
                    data = None
                yield compute_digest(data) if isinstance(data, bytes) else None
