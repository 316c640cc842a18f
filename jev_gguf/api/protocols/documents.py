"""Converts a rerank query or document, in any client's format, to one string with media placeholders."""

import itertools
from collections.abc import Sequence
from typing import Any

from jev_gguf.api.protocols.content_parts import flatten_content
from jev_gguf.errors import RequestError
from jev_gguf.formats.base import as_text
from jev_gguf.schema.attachments import Attachments
from jev_gguf.schema.validation import truncate_key

_MEDIA_FIELDS = {"image": "image", "image_url": "image", "video": "video", "video_url": "video"}
DEFAULT_FIELDS = (*_MEDIA_FIELDS, "text", "content")


def parse_document(document: object, param: str, attachments: Attachments, rank_fields: Sequence[str] = ()) -> str:
    if isinstance(document, str | list):
        return flatten_content(document, param, attachments)
    if not isinstance(document, dict):
        raise RequestError("must be text, an object or an array of parts", param=param)
    for name in () if rank_fields else document:
        intended_name = name.lower().removesuffix("s")
        if name not in DEFAULT_FIELDS and intended_name in DEFAULT_FIELDS and document[name]:
            message = f'would be ignored; name it "{intended_name}", or list the fields to read in rank_fields'
            raise RequestError(message, param=f"{param}.{name}")
    names = [name for name in rank_fields or DEFAULT_FIELDS if document.get(name) is not None]
    if not names:
        expected_fields = "any of rank_fields" if rank_fields else '"text", "image", "video" or "content"'
        raise RequestError(f"has no content: it does not have {expected_fields}", param=param)
    texts = (_parse_field(name, document[name], f"{param}.{truncate_key(name)}", attachments) for name in names)
    return "\n".join(itertools.chain.from_iterable(texts))


def find_ignored_fields(documents: Sequence[object]) -> list[str]:
    """Return the field names that are ignored if the request has no `rank_fields`. `type` has no content to ignore."""
    provided_names = (
        name
        for document in documents
        if isinstance(document, dict)
        for name, value in document.items()
        if value is not None
    )
    return [name for name in dict.fromkeys(provided_names) if name not in (*DEFAULT_FIELDS, "type")]


def format_returned_document(document: Any) -> dict[str, Any]:
    """Format a document for `return_documents`. Cohere's and LiteLLM's types require `text`, even for an image."""
    if isinstance(document, str):
        return {"text": document}
    fields = document if isinstance(document, dict) else {"content": document}
    text = fields.get("text")
    return fields | {"text": "" if text is None else _join_text_segments(text)}


def _parse_field(name: str, value: Any, param: str, attachments: Attachments) -> list[str]:
    media_type = _MEDIA_FIELDS.get(name)
    if media_type == "image" and isinstance(value, list):
        return [attachments.add(image, f"{param}.{index}", media_type) for index, image in enumerate(value)]
    if media_type:
        return [attachments.add(value, param, media_type)]
    if name in DEFAULT_FIELDS:
        return [flatten_content(_join_text_segments(value), param, attachments)]
    return [f"{name}: {as_text(value)}"]


def _join_text_segments(text: Any) -> Any:
    """Concatenate a list of strings without a separator, as llama-server does. Return any other value unchanged."""
    is_split = isinstance(text, list) and all(isinstance(segment, str) for segment in text)
    return "".join(text) if is_split else text
