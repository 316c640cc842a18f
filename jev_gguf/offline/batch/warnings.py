"""One-time batch warnings: oversized rows, sparsely sampled videos, and `--combine any` with a choice question."""

import logging
from itertools import pairwise

from jev_gguf.common.warn_once import WarnOnce
from jev_gguf.errors import RequestError
from jev_gguf.offline.backends.base import RowResult
from jev_gguf.offline.batch.combine import CombineRule
from jev_gguf.offline.inputs.rows import InputOptions, Row

log = logging.getLogger(__name__)
_MAX_FRAME_GAP_S = 2


class BatchWarnings:
    def __init__(self, input_options: InputOptions, combine: CombineRule | None) -> None:
        self._windows = input_options.windows
        self._combine = combine
        self._warn_once = WarnOnce(log)

    def check_result(self, row: Row, result: RowResult) -> None:
        if isinstance(result, RequestError):
            if result.code == "max_tokens_exceeded" and not row.media_digest:
                if self._windows.tokens:
                    hint = "lower the token count in --every"
                else:
                    hint = "--every 2000tokens splits it into windows"
                self._warn_once("%s is too long for the model; %s", row.id, hint)
            # The id of a video window contains "#t=".
            elif result.code in ("max_tokens_exceeded", "body_too_large") and "#t=" in str(row.id):
                self._warn_once("the request for %s is too large; lower --frames", row.id)
            return
        for media in result.media_details:
            timestamps = media.get("times", ())
            max_gap_s = max((end - start for start, end in pairwise(timestamps)), default=0)
            if max_gap_s > _MAX_FRAME_GAP_S:
                self._warn_once(
                    "%s was sampled at %d frames, up to %.0f s apart; for a video file or a directory, --every 5s "
                    "answers each five-second window",
                    *(row.id, len(timestamps), max_gap_s),
                )
        if self._combine == "any" and any(answer.question.type == "choice" for answer in result.by_id.values()):
            self._warn_once(
                "For a choice, --combine any selects the most confident window; "
                "to detect a rare event, use a noul or a score"
            )
