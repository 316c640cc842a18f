"""The prompt format of causal rerankers, which are trained on one query-document template and support no other task.

A GGUF stores the template, with {query} and {document}, under `TEMPLATE_KEY`. The rank head is the classifier that
replaces the LM head, and is stored in `HEAD_TENSOR` with one row per label.
"""

import re
from dataclasses import replace
from pathlib import Path

from jev_gguf.errors import ModelError, RequestError
from jev_gguf.formats.base import Format, Labels, Renderer, as_text, render_leading_media
from jev_gguf.formats.labels import find_labels
from jev_gguf.formats.tokenizer import Tokenizer
from jev_gguf.gguf_header import Header
from jev_gguf.schema.request import Question, Request, make_noul_question

HEAD_TENSOR = "cls.output.weight"
TEMPLATE_KEY = "tokenizer.chat_template.rerank"
RANK_POOLING = 4  # enum llama_pooling_type
LABELS = ("yes", "no")
# The first Qwen3-Reranker release has a chat model's config and template, so only its name identifies it.
QWEN_NAME_PATTERN = re.compile(r"qwen3[-_. ]?reranker", re.IGNORECASE)
QWEN_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_ARCHITECTURES = ("qwen3", "qwen3vl")  # the causal architectures for which llama.cpp loads a rank head
_PLACEHOLDER = re.compile(r"\{(query|document)\}")
_INSTRUCTION = re.compile(r"(?<=<Instruct>: )[^{}\n]*?(?=\n?<Query>)")


class RerankerFormat(Format):
    """Renders one prompt per document.

    `request.state` is the query or `[instruction, query]`, and each question's `instructions` is a document.
    """

    name = "rerank"
    is_reranker = True

    def __init__(self, template: str, labels: Labels) -> None:
        self.labels = labels
        self._template = template

    def bind(self, request: Request) -> Renderer:
        instruction, query = request.state if isinstance(request.state, list) else ("", request.state)
        parts = _PLACEHOLDER.split(self._template)  # literal text alternating with placeholder names
        if instruction.strip():
            if not _INSTRUCTION.search(self._template):
                message = "is not supported by this reranker's prompt template; omit it, or include it in the query"
                raise RequestError(message, param="instruction")
            parts[::2] = [_INSTRUCTION.sub(lambda _: instruction, text) for text in parts[::2]]

        def render_prompt(question: Question) -> str:
            values = {
                "query": render_leading_media(request) + as_text(query),
                "document": as_text(question.instructions),
            }
            return "".join(values[part] if index % 2 else part for index, part in enumerate(parts))

        return render_prompt


def to_reranker_request(request: Request) -> Request:
    """Convert a rerank request to `RerankerFormat`'s input, using the client's original texts in `request.ranking`."""
    ranking = request.ranking
    assert ranking is not None
    documents = tuple(make_noul_question(id, document) for id, document in ranking.documents.items())
    return replace(request, state=[ranking.instruction, ranking.query], questions=documents)


def has_rank_head(header: Header) -> bool:
    """Return whether the model is scored by a rank head. A Qwen3 model has `HEAD_TENSOR` for no other purpose."""
    if header.get("decision.type") is not None:
        return False
    has_tensor = header.architecture in _ARCHITECTURES and HEAD_TENSOR in header.tensors
    return has_tensor or header.get("pooling_type") == RANK_POOLING


def read_rank_head_labels(header: Header) -> Labels:
    """Return the rank head's row indices for yes and no. Raise ModelError if the head is missing or unsupported."""
    name, head = header.path.name, header.tensors.get(HEAD_TENSOR)
    if header.architecture not in _ARCHITECTURES:
        raise ModelError(
            f"{name} is a {header.architecture} reranker, and only {' and '.join(_ARCHITECTURES)} "
            "rerankers are supported; serve it with llama-server --reranking"
        )
    if head is None:
        raise ModelError(f"{name} is a reranker that lacks its head, {HEAD_TENSOR}; serve its checkpoint instead")
    row_count = head.shape[1] if len(head.shape) > 1 else 1
    labels = [str(label).lower() for label in header.get("classifier.output_labels", ())]
    if row_count == 1:
        return Labels(LABELS, (0, 1))
    if row_count != len(LABELS) or sorted(labels) != sorted(LABELS):
        raise ModelError(
            f"{name} has a classifier head with {row_count} rows and the labels {labels}, but a reranker has one row, "
            "or rows for yes and no; serve it with llama-server"
        )
    return Labels(LABELS, tuple(map(labels.index, LABELS)))


def find_reranker(header: Header, tokenizer: Tokenizer, requested_format: str | Path | None) -> RerankerFormat | None:
    """Return a reranker's format, or None for another model. `requested_format` (--format) is a template file."""
    filename, template = header.path.name, header.fields.get(TEMPLATE_KEY)
    if has_rank_head(header):
        if requested_format:
            return RerankerFormat(_read_template_file(Path(requested_format), filename), read_rank_head_labels(header))
        if not is_rerank_template(template):
            raise ModelError(
                f"{filename} is a reranker that has no prompt template ({TEMPLATE_KEY}); write one in a text file, "
                "with the placeholders {query} and {document}, and pass that file as --format"
            )
        return RerankerFormat(str(template), read_rank_head_labels(header))
    if (
        requested_format
        or header.get("decision.type")
        or (header.architecture != "qwen3" and "jev.format" in header.fields)
    ):
        return None
    # Many published files were converted as chat models, so only the name identifies them.
    model_name = str(header.fields.get("general.name", ""))
    if header.architecture == "qwen3" and QWEN_NAME_PATTERN.search(f"{filename} {model_name}"):
        return RerankerFormat(QWEN_TEMPLATE, find_labels(tokenizer, LABELS, require_all=True))
    if template or "rerank" in model_name.lower():
        raise ModelError(
            f"{filename} appears to be a reranker, but has no rank head; serve a file that includes the head, "
            "or pass --format chat to use it as a chat model"
        )
    return None


def is_rerank_template(text: object) -> bool:
    return isinstance(text, str) and set(_PLACEHOLDER.findall(text)) == {"query", "document"}


def _read_template_file(path: Path, model_filename: str) -> str:
    requirement = (
        f"{model_filename} is a reranker, so --format takes only a UTF-8 file with a template containing {{query}} and "
        "{document}"
    )
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ModelError(f"{requirement}; {path} cannot be read as UTF-8 text") from error
    if not is_rerank_template(text):
        raise ModelError(f"{requirement}; {path} does not have both placeholders")
    return text
