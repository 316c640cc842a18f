"""Compiles a request to engine prompts, rendering and tokenizing its state once.

A format renders each question as a complete prompt. The prefix that the prompts share is tokenized once:

    <system prompt> <state> ...a long log... </state> Question: | Is it late? ... Answer:
    `------------------------ prefix --------------------------' `------- suffix ------'
                           ^ 1               ^ 2               ^ 3

The cache breakpoints (^) are the offsets where a later prompt is likely to diverge from this one: if it has (1) a
different state, (2) the same state with text appended, or (3) a different question. The prefix always ends at a token
boundary, where splitting the text does not change its tokens.
"""

import copy
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from jev_gguf.engine.prompt import MediaChunk, Prompt, PromptPart, TokenIds, count_common_prefix
from jev_gguf.errors import MediaError, RequestError
from jev_gguf.formats.base import Format, QuestionRejectedError, Renderer
from jev_gguf.formats.tokenizer import LINE_START, SLICE_CHARS, Tokenizer
from jev_gguf.schema import limits, markers
from jev_gguf.schema.attachments import map_strings
from jev_gguf.schema.request import ImageInput, Option, Question, Request, make_noul_question
from jev_gguf.schema.validation import collect_strings, truncate_key

# When a log, chat or JSON list is appended to, it diverges from its previous version just before its closing tokens.
GROWTH_MARGIN_TOKENS = 16  # the distance from breakpoint 2 to breakpoint 3
MIN_GROWING_STATE_TOKENS = 48  # a shorter state is cheaper to recompute than to snapshot at breakpoint 2 as well
_BOUNDARY_CONTEXT_CHARS = 48  # the length of text that is tokenized to verify a token boundary
# The start of a line or a word, where tokenizers begin a new token regardless of the following text.
_TOKEN_BOUNDARY = re.compile(LINE_START.pattern + r"|(?<=[^\W\d])(?= [^\W\d])")
# Questions that share no text with a real one, used to find the question-independent part of a prompt.
_DUMMY_QUESTIONS = (
    Question("\0", "choice", "\0", (Option("\0"), Option("\1"))),
    Question("\0", "score", "\0", (Option("0", "\0"), Option("1", "\1"))),
)


class _EncodedText(NamedTuple):
    token_ids: TokenIds
    media_chunks: tuple[tuple[int, MediaChunk], ...]


class Compiler:
    """The per-model state of prompt compilation: the format, the tokenizer and the template prefix of every prompt."""

    def __init__(self, format: Format, tokenizer: Tokenizer, max_tokens: int) -> None:
        self.format = format
        self.tokenizer = tokenizer
        self.max_tokens = min(max_tokens, format.max_tokens or max_tokens)
        # The template prefix is the common prefix of the prompts for two unrelated states, "a" and "7".
        texts = [format.bind(Request(state, _DUMMY_QUESTIONS[:1]))(_DUMMY_QUESTIONS[0]) for state in "a7"]
        first_token_ids, second_token_ids = map(tokenizer.tokenize, texts)
        self.template_prefix = first_token_ids[: count_common_prefix(first_token_ids, second_token_ids)]
        self.scope = b""

    def bind_request(self, scope: bytes, raise_if_cancelled: Callable[[], None]) -> Self:
        """Return a copy for one request: it uses the cache scope `scope`, and polls `raise_if_cancelled`."""
        compiler = copy.copy(self)
        compiler.scope, compiler.tokenizer = scope, self.tokenizer.copy_for_request(scope, raise_if_cancelled)
        return compiler

    def render_sample_prompts(self) -> list[str]:
        """Return sample prompts and the format's `revision`, which together identify the format in a fingerprint."""
        questions = (*_DUMMY_QUESTIONS, make_noul_question("", None))
        request = Request({"": 0}, questions)

        def render_prompt(question: Question) -> str:
            return self.format.bind(request)(question)

        prompts = [_render_dummy(render_prompt, question) for question in questions]
        return [*prompts, self.format.revision] if self.format.revision else prompts

    def validate_request(self, request: Request) -> None:
        if self.format.is_reranker and request.questions and request.ranking is None:
            message = "is a reranker, which only ranks documents; use /v1/rerank, or serve a decision model"
            raise RequestError(message, param="model")
        for question in request.questions:
            max_options = self.format.get_max_options(question.type)
            if not max_options:
                message = f"is {question.type}, which this model was not trained on; use another type"
                raise RequestError(message, param=f"questions.{question.id}.type", code="unsupported_question")
            if len(question.options) > max_options:
                message = f"has {len(question.options)} options, but this model has labels for {max_options}; use fewer"
                raise RequestError(message, param=f"questions.{question.id}.criteria")


class PromptBuilder:
    """Builds the prompts of one request. `media_parts` has the prompt parts of each item in `request.media`."""

    def __init__(self, compiler: Compiler, request: Request, media_parts: Sequence[Sequence[PromptPart]]) -> None:
        self._compiler = compiler
        self._tokenizer = compiler.tokenizer
        self._request = request
        self._media_parts = media_parts
        self._reject_oversized_request()
        self._questions = {question.id: self._escape_question(question) for question in request.questions}
        state = map_strings(request.state, self._tokenizer.escape_special_tokens, keys=True)
        escaped_request = Request(state, tuple(self._questions.values()), request.media, request.leading_media)
        self._render = compiler.format.bind(escaped_request)
        self._render_without_state = (
            compiler.format.bind(Request("\0", escaped_request.questions)) if compiler.format.question_first else None
        )

        # In any format, the shared text is the part of the prompt that an unrelated question leaves unchanged.
        first_question = escaped_request.questions[0]
        self._first_text = self._render(first_question)
        other_type_dummy, fallback_dummy = (
            _DUMMY_QUESTIONS if first_question.type == "score" else _DUMMY_QUESTIONS[::-1]
        )
        other_text = _render_dummy(self._render, other_type_dummy) or _render_dummy(self._render, fallback_dummy)
        shared_text = _find_common_prefix(self._first_text, other_text)
        # `_shared_remainder` is the shared text after the prefix: tokenized with each suffix, but counted only once.
        self._prefix_text, remainder_token_ids = self._split_shared_text(shared_text)
        self._shared_text = shared_text
        self._suffix_continues_text = remainder_token_ids is not None
        self._prefix = self._encode(self._prefix_text, "state", is_continuation=False)
        if remainder_token_ids is None:
            remainder_token_ids = self._encode_suffix(shared_text[len(self._prefix_text) :], "state").token_ids
        self._shared_remainder = remainder_token_ids
        self._num_state_media = len(media_parts) - self._count_question_media() if media_parts else 0
        self._num_shared_tokens: int | None = None
        self.input_tokens = 0

    @property
    def state_tokens(self) -> int:
        """The number of `input_tokens` that all questions share: the template prefix and the state."""
        return self._num_shared_tokens or 0

    def build_prompt(self, question: Question, order: Sequence[int]) -> Prompt:
        """Build the prompt for `question` with its option indices in `order`, and add its tokens to `input_tokens`."""
        param, text = f"questions.{question.id}", self._render_text(question, order)
        if self._media_parts and len(set(markers.MEDIA.findall(text))) < self._num_state_media:
            raise MediaError("this model's format does not render media in this field", "state")
        if self._render_without_state is not None:
            param = "state"  # the state is in the suffix, and is more likely than the question to be too long
        if text.startswith(self._prefix_text):
            prefix = self._prefix
            suffix = self._encode_suffix(text[len(self._prefix_text) :], param)
            num_shared_tokens = len(prefix.token_ids) + count_common_prefix(suffix.token_ids, self._shared_remainder)
        else:  # a template may render a different prefix for some questions
            prefix = _EncodedText(self._shared_remainder[:0], ())
            suffix = self._encode(text, param, is_continuation=False)
            num_shared_tokens = 0
        prefix_length = len(prefix.token_ids)
        if prefix_length + len(suffix.token_ids) == 0:
            raise RequestError("makes an empty prompt in this model's format; provide non-empty input", param=param)
        self._record_prompt_length(prefix_length + len(suffix.token_ids), num_shared_tokens, param)

        if self._render_without_state is not None:  # with `question_first`, the breakpoint is where the state starts
            text_without_state = self._render_without_state(self._reorder_options(question, order))
            question_text = _find_common_prefix(text, text_without_state)[len(self._prefix_text) :]
            question_token_ids = self._encode_suffix(question_text, param).token_ids
            cache_breakpoints = [prefix_length + count_common_prefix(suffix.token_ids, question_token_ids)]
        else:
            cache_breakpoints = self._compute_breakpoints(prefix, suffix, num_shared_tokens)
        return self._assemble_prompt(prefix, suffix, cache_breakpoints)

    def build_state_prompt(self, param: str) -> Prompt:
        """Build the prompt that precedes scored continuations: the question-independent text, right-stripped."""
        suffix = self._encode_suffix(self._shared_text[len(self._prefix_text) :].rstrip(), "state")
        num_tokens = len(self._prefix.token_ids) + len(suffix.token_ids)
        self._record_prompt_length(num_tokens, num_tokens, param)
        # Drop the final breakpoint: the last token belongs to the continuation trie, which is never split.
        cache_breakpoints = self._compute_breakpoints(self._prefix, suffix, num_tokens)[:-1]
        return self._assemble_prompt(self._prefix, suffix, cache_breakpoints)

    def tokenize_continuations(self, texts: Sequence[str], param: str) -> list[tuple[int, ...]]:
        """Tokenize each user-provided text as a continuation of a prompt."""
        continuations, total_tokens = [], self.input_tokens
        for text in texts:
            self._reject_oversized_text(text, param)
            escaped_text = self._tokenizer.escape_special_tokens(text)
            continuations.append(tuple(self._tokenizer.tokenize(f" {escaped_text}", is_continuation=True).tolist()))
            total_tokens += len(continuations[-1])
            check_total_tokens(total_tokens)
        return continuations

    def check_continuation_fits(self, prompt: Prompt, num_continuation_tokens: int, param: str) -> None:
        num_tokens = len(prompt) + num_continuation_tokens
        if num_tokens > self._compiler.max_tokens:
            length_text = f"{num_tokens} (including {num_continuation_tokens} in the scored continuation)"
            error_param = param if 2 * num_continuation_tokens > len(prompt) else "state"
            raise self._make_too_long_error(length_text, error_param)

    def add_input_tokens(self, num_tokens: int) -> None:
        self.input_tokens += num_tokens
        check_total_tokens(self.input_tokens)

    def render_debug_text(self, question: Question, order: Sequence[int]) -> str:
        return self._format_debug_text(self._render_text(question, order))

    def render_debug_state_text(self) -> str:
        return self._format_debug_text(self._shared_text.rstrip())

    def _compute_breakpoints(self, prefix: _EncodedText, suffix: _EncodedText, num_shared_tokens: int) -> list[int]:
        num_template_tokens = self._count_template_tokens(prefix, suffix)
        if num_shared_tokens - num_template_tokens >= MIN_GROWING_STATE_TOKENS:
            return [num_template_tokens, num_shared_tokens - GROWTH_MARGIN_TOKENS, num_shared_tokens]
        return [num_template_tokens, num_shared_tokens]

    def _count_template_tokens(self, prefix: _EncodedText, suffix: _EncodedText) -> int:
        """Return the number of leading tokens that belong to the template and do not depend on the request."""
        template_prefix = self._compiler.template_prefix
        leading_token_ids = prefix.token_ids
        if len(leading_token_ids) < len(template_prefix):
            leading_token_ids = np.append(prefix.token_ids, suffix.token_ids)
        return count_common_prefix(leading_token_ids, template_prefix)

    def _assemble_prompt(self, prefix: _EncodedText, suffix: _EncodedText, cache_breakpoints: Sequence[int]) -> Prompt:
        media_chunks = prefix.media_chunks + tuple(
            (len(prefix.token_ids) + offset, chunk) for offset, chunk in suffix.media_chunks
        )
        scope = self._compiler.scope
        num_unscoped_tokens = self._count_template_tokens(prefix, suffix) if scope else 0
        for offset, chunk in media_chunks:  # move a breakpoint inside a media chunk to the chunk's end
            cache_breakpoints = [
                offset + chunk.size if offset < position < offset + chunk.size else position
                for position in cache_breakpoints
            ]
        return Prompt(
            prefix.token_ids,
            suffix.token_ids,
            media_chunks,
            tuple(cache_breakpoints),
            cache_scope=scope,
            shared_length=num_unscoped_tokens,
        )

    def _format_debug_text(self, text: str) -> str:
        def format_placeholder(match: re.Match[str]) -> str:
            is_video = not isinstance(self._request.media[int(match[1])], ImageInput)
            return self._compiler.format.get_media_placeholder(video=is_video)

        return markers.MEDIA.sub(format_placeholder, text.replace(markers.LITERAL, "").replace(markers.BOUNDARY, ""))

    def _reject_oversized_request(self) -> None:
        """Reject a request far over `max_tokens` before its special tokens are escaped, which can be slower."""
        request = self._request
        state_chars = sum(map(len, collect_strings(request.state)))
        question_chars = [sum(map(len, question.collect_texts())) for question in request.questions]
        max_question_chars = max(question_chars)
        if state_chars + max_question_chars > 4 * SLICE_CHARS:
            longest_question = request.questions[question_chars.index(max_question_chars)]
            text = self._compiler.format.bind(request)(longest_question)  # a template may render only part of the state
            param = "state" if state_chars > max_question_chars else f"questions.{truncate_key(longest_question.id)}"
            self._reject_oversized_text(markers.strip_markers(text), param)

    def _count_question_media(self) -> int:
        """Count the media items that any question references. All other items must appear in every prompt."""
        texts = (text for question in self._request.questions for text in question.collect_texts())
        return len({index for text in texts for index in markers.MEDIA.findall(text)})

    def _escape_question(self, question: Question) -> Question:
        escape = self._tokenizer.escape_special_tokens
        options = tuple(
            Option(escape(option.key), map_strings(option.description, escape, keys=True))
            for option in question.options
        )
        return Question(
            escape(question.id), question.type, map_strings(question.instructions, escape, keys=True), options
        )

    def _reorder_options(self, question: Question, order: Sequence[int]) -> Question:
        escaped = self._questions[question.id]
        return Question(escaped.id, escaped.type, escaped.instructions, tuple(escaped.options[i] for i in order))

    def _render_text(self, question: Question, order: Sequence[int]) -> str:
        if question is self._request.questions[0] and list(order) == sorted(order):
            return self._first_text
        return self._render(self._reorder_options(question, order))

    def _split_shared_text(self, shared_text: str) -> tuple[str, TokenIds | None]:
        """Return the longest independently tokenizable prefix of `shared_text`, and the remainder's token ids.

        The token ids are None if no token boundary was found; the prefix is then empty or ends with a media item.
        """
        media_end = max((match.end() for match in markers.MEDIA.finditer(shared_text)), default=0)
        line_start = shared_text.rstrip().rfind("\n", media_end) + 1
        if (
            self._tokenizer.vocabulary.has_independent_words
            and LINE_START.match(shared_text, line_start)
            and len(shared_text) - line_start < _BOUNDARY_CONTEXT_CHARS
        ):
            return shared_text[:line_start], self._tokenizer.tokenize(shared_text[line_start:], is_continuation=True)
        search_start = max(media_end + 1, len(shared_text) - 4 * _BOUNDARY_CONTEXT_CHARS)
        boundaries = [match.start() for match in _TOKEN_BOUNDARY.finditer(shared_text, search_start)]
        for boundary in reversed(boundaries[-3:]):
            context = shared_text[max(media_end, boundary - _BOUNDARY_CONTEXT_CHARS) : boundary]
            remainder = shared_text[boundary:]
            remainder_token_ids = self._tokenizer.tokenize(remainder, is_continuation=True)
            split_token_ids = np.append(self._tokenizer.tokenize(context), remainder_token_ids)
            if np.array_equal(split_token_ids, self._tokenizer.tokenize(context + remainder)):
                return shared_text[:boundary], remainder_token_ids
        return shared_text[:media_end], None

    def _encode_suffix(self, text: str, param: str) -> _EncodedText:
        """Encode `text`, which directly follows `_prefix_text`."""
        return self._encode(text, param, is_continuation=self._suffix_continues_text)

    def _encode(self, text: str, param: str, *, is_continuation: bool) -> _EncodedText:
        if not self._media_parts and len(text) <= SLICE_CHARS:
            return _EncodedText(self._tokenizer.tokenize(text, is_continuation=is_continuation), ())
        token_arrays, media_chunks, num_tokens = [np.empty(0, np.int64)], [], 0
        for index, segment in enumerate(markers.MEDIA.split(text)):  # text alternating with media indices
            for part in self._media_parts[int(segment)] if index % 2 else [segment]:
                if isinstance(part, MediaChunk):
                    media_chunks.append((num_tokens, part))
                    part = part.token_ids
                elif isinstance(part, str):
                    self._reject_oversized_text(part, param)
                    part = self._tokenizer.tokenize(part, is_continuation=is_continuation and index == 0)
                token_arrays.append(part)
                num_tokens += len(part)
                if num_tokens > limits.MAX_TOTAL_TOKENS:
                    raise self._make_too_long_error(f"over {num_tokens}", param)
        return _EncodedText(np.concatenate(token_arrays), tuple(media_chunks))

    def _reject_oversized_text(self, text: str, param: str) -> None:
        """Reject a text that far exceeds `max_tokens`, without tokenizing all of it."""
        if min_tokens := self._tokenizer.count_if_far_over_limit(text, self._compiler.max_tokens, param):
            raise self._make_too_long_error(f"over {min_tokens}", param)

    def _record_prompt_length(self, num_tokens: int, num_shared_tokens: int, param: str) -> None:
        """Add a prompt to `input_tokens`, counting shared tokens once. Raise RequestError if it is too long."""
        if num_tokens > self._compiler.max_tokens:
            length_text = str(num_tokens)
            if self._render_without_state is None:
                num_suffix_tokens = num_tokens - num_shared_tokens
                length_text += f" ({num_shared_tokens} in the shared prefix and {num_suffix_tokens} in the suffix)"
            raise self._make_too_long_error(length_text, "state" if 2 * num_shared_tokens > num_tokens else param)
        if self._num_shared_tokens is None:
            self.input_tokens = self._num_shared_tokens = num_shared_tokens
        self.add_input_tokens(num_tokens - min(num_shared_tokens, self._num_shared_tokens))

    def _make_too_long_error(self, length_text: str, param: str) -> RequestError:
        message = (
            f"the prompt's length in tokens is {length_text}; the limit is {self._compiler.max_tokens}, so shorten it"
        )
        return RequestError(message, param=param, code="max_tokens_exceeded")


def check_total_tokens(num_tokens: int) -> None:
    """Raise RequestError if a request's prompts exceed `limits.MAX_TOTAL_TOKENS` in total."""
    if num_tokens > limits.MAX_TOTAL_TOKENS:
        message = f"total at least {num_tokens} tokens; the limit is {limits.MAX_TOTAL_TOKENS}, so split the request"
        raise RequestError(message, param="questions", code="max_tokens_exceeded")


def _render_dummy(render: Renderer, question: Question) -> str:
    """Render `question`, or return "" if it is rejected: a template may support only some question or state types."""
    try:
        return render(question)
    except QuestionRejectedError:
        return ""


def _find_common_prefix(first: str, second: str) -> str:
    """Return the longest common prefix that does not end inside a media marker. Bisection keeps the scan in C."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first.startswith(second[low:middle], low) else (low, middle - 1)
    return markers.strip_truncated_marker(first[:low])
