"""The rerank API that llama-server, vLLM, Jina and Cohere share, and its variant in Text Embeddings Inference (TEI).

The query is the state (the shared prompt prefix) and each document is a noul (a yes/no question), so the query is
evaluated once and documents are scored independently. With `readout=names`, the score is instead based on the
likelihood of the query given the document. A reranker model scores with its rank head.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import Field
from starlette.responses import JSONResponse, Response

from jev_gguf.api.protocols.documents import (
    DEFAULT_FIELDS,
    find_ignored_fields,
    format_returned_document,
    parse_document,
)
from jev_gguf.api.routes.decision import DecisionRoute, ErrorMapper, render_json
from jev_gguf.errors import RequestError
from jev_gguf.formats.rerank_prompt import apply_rerank_prompt
from jev_gguf.schema import limits
from jev_gguf.schema.answers import Answer, Decision
from jev_gguf.schema.attachments import Attachments
from jev_gguf.schema.request import make_noul_question
from jev_gguf.schema.systemone import CommonFields, ParsedRequest
from jev_gguf.schema.unknown_fields import FieldSpec, format_names
from jev_gguf.schema.validation import validate_json, validate_model

MAX_RANK_FIELDS = 64


class RerankBody(CommonFields):
    model: str | None = None
    query: Any = Field(description="Text, or any other format that a document accepts.")
    documents: Any = Field(
        None,
        description="An array of documents, or a single document. Each is text, an array of content parts, or an "
        "object with `text`, `image`, `video` or `content`.",
    )
    texts: Any = Field(None, description="An alternative to `documents` that selects TEI's response: a bare array.")
    instruction: str | None = Field(None, description="What makes a document relevant.")
    top_n: int | None = Field(None, ge=0, description="The number of results to return; all if omitted or 0.")
    rank_fields: list[str] | None = Field(
        None, max_length=MAX_RANK_FIELDS, description="The fields to read from a document that is an object, in order."
    )
    return_documents: bool | None = False
    return_text: bool | None = Field(False, description="TEI's name for `return_documents`.")
    raw_scores: bool | None = Field(False, description="Returns log-odds instead of probabilities.")


# TEI's clients send both `ignored` fields with every request. A text that is too long is rejected, never truncated.
_FIELDS = RerankBody.make_field_spec(
    "query", "documents", "instruction", "rank_fields", ignored=("truncate", "truncation_direction")
)
_QUERY_FIELDS = FieldSpec((*DEFAULT_FIELDS, "type"), DEFAULT_FIELDS)


def parse_request(raw_body: Any, uploads: Mapping[str, bytes]) -> ParsedRequest:
    attachments = Attachments(uploads)
    attachments.unknown_fields.check_fields(raw_body, _FIELDS)
    body = validate_model(RerankBody, raw_body)
    field, items = _select_documents(body)
    documents = {f"{field}.{index}": document for index, document in enumerate(items)}
    top_level_fields = {name: getattr(body, name) for name in ("query", "instruction", "rank_fields", field)}
    # Check each document separately to identify an invalid one, then all together to limit their total size.
    for param, value in (documents | top_level_fields).items():
        validate_json(value, param)
    rank_fields = list(dict.fromkeys(body.rank_fields or ()))
    attachments.unknown_fields.check_fields(body.query, _QUERY_FIELDS, "query")
    query = parse_document(body.query, "query", attachments)
    questions = tuple(
        make_noul_question(document_id, parse_document(document, document_id, attachments, rank_fields))
        for document_id, document in documents.items()
    )
    # `build_request` precedes `apply_rerank_prompt`, so that the keys of `assets` match only in the client's text.
    request = body.build_request([body.instruction or "", query], questions, attachments)
    if not request.state[1].strip() and not request.leading_media:
        raise RequestError("is blank; provide a query to rank the documents by", param="query")
    returned_documents = items if body.return_documents or body.return_text else None
    request = replace(request, warnings=(*request.warnings, *_collect_document_warnings(items, rank_fields)))
    return ParsedRequest(
        apply_rerank_prompt(request),
        partial(_build_response, body.top_n or None, bool(body.raw_scores), returned_documents),
    )


def _select_documents(body: RerankBody) -> tuple[str, list[Any]]:
    """Return the name of the documents field, and the documents. vLLM also accepts one document without an array."""
    if body.documents is not None and body.texts is not None:
        raise RequestError('cannot be combined with "documents"; set only one of the two', param="texts")
    field, value = ("documents", body.documents) if body.texts is None else ("texts", body.texts)
    if value is None:
        raise RequestError("this field is required", param=field, code="missing")
    items = value if isinstance(value, list) else [value]
    if not 1 <= len(items) <= limits.MAX_QUESTIONS:
        raise RequestError(f"has {len(items)} entries; expected between 1 and {limits.MAX_QUESTIONS}", param=field)
    return field, items


def _collect_document_warnings(documents: list[Any], rank_fields: list[str]) -> list[str]:
    """Return warnings for ignored document fields, and for `rank_fields` that no document has.

    An ignored field is not an error, because a document is often a client's complete record.
    """
    objects = [document for document in documents if isinstance(document, dict)]
    names_by_warning = {
        "These document fields were ignored, because rank_fields does not list them": (
            [] if rank_fields else find_ignored_fields(objects)
        ),
        "No document has these rank_fields": [
            name for name in rank_fields if objects and all(name not in document for document in objects)
        ],
    }
    return [f"{text}: {format_names(names)}." for text, names in names_by_warning.items() if names]


def _build_response(
    top_n: int | None, raw_scores: bool, returned_documents: list[Any] | None, decision: Decision
) -> dict[str, Any]:
    # Scores are not rounded, because clients re-sort by them. When P(yes) saturates at 1, P(no) breaks ties.
    compute_score = _compute_log_odds if raw_scores else lambda answer: float(answer.exact_probabilities[0])
    ranked = sorted(
        (-compute_score(answer), answer.exact_probabilities[1], index) for index, answer in enumerate(decision.answers)
    )
    results = [
        {"index": index, "relevance_score": -negated_score}
        | ({"document": format_returned_document(returned_documents[index])} if returned_documents else {})
        for negated_score, _, index in ranked[:top_n]
    ]
    input_tokens = decision.input_tokens
    return {
        "object": "list",
        "model": decision.model,
        "results": results,
        "usage": {"prompt_tokens": input_tokens, "total_tokens": input_tokens},
        "meta": {"tokens": {"input_tokens": input_tokens}, "warnings": decision.warnings},
        **decision.extension_fields,
    }


def _compute_log_odds(answer: Answer) -> float:
    assert answer.logits is not None
    return float(answer.logits[0] - answer.logits[1])


def _render_tei(response_body: dict[str, Any]) -> Response:
    """Render TEI's response. It is a bare array, so the `x_` extension fields go in its first element."""
    ranks = [
        {"index": result["index"], "score": result["relevance_score"]}
        | ({"text": result["document"]["text"]} if "document" in result else {})
        for result in response_body["results"]
    ]
    ranks[0] |= {name: value for name, value in response_body.items() if name.startswith("x_")}
    return JSONResponse(ranks)


def _create_error_mapper(raw_body: dict[str, Any]) -> ErrorMapper:
    return partial(_map_error_param, "documents" if raw_body.get("texts") is None else "texts")


def _map_error_param(documents_field: str, error: RequestError) -> RequestError:
    """Map `state` to `query`, `questions` to `documents_field`, and `questions.ID` to ID, the document's path."""
    root, _, document_path = (error.param or "").partition(".")
    field = {"state": "query", "questions": documents_field}.get(root)
    if field is None:
        return error
    return RequestError(error.reason, param=document_path or field, code=error.code)


EXAMPLE = {
    "query": "How do I get my money back?",
    "documents": ["Parcels leave our depot at noon.", "Refunds reach your card within five days."],
    "top_n": 1,
}
ROUTE = DecisionRoute(
    "/v1/rerank",
    "Documents in order of relevance to a query",
    RerankBody,
    EXAMPLE,
    parse_request,
    select_renderer=lambda raw_body: render_json if raw_body.get("texts") is None else _render_tei,
    aliases=("/v2/rerank", "/rerank", "/v1/reranking", "/reranking"),
    select_error_mapper=_create_error_mapper,
)
