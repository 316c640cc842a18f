"""Converts the content of an OpenAI message to one string."""

from jev_gguf.errors import RequestError
from jev_gguf.formats.base import as_text
from jev_gguf.schema.attachments import Attachments

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def flatten_content(content: object, param: str, attachments: Attachments) -> str:
    """Join the content parts with newlines, replacing each image or video with a placeholder."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RequestError("must be text or an array of parts", param=param)
    return "\n".join(_parse_part(part, f"{param}.{i}", attachments) for i, part in enumerate(content))


def _parse_part(part: object, param: str, attachments: Attachments) -> str:
    if isinstance(part, dict):
        if placeholder := attachments.extract_media_part(part, param):
            return placeholder
        part_type = str(part.get("type"))
        if part_type == "input_json" and "data" in part:
            return as_text(part["data"])
        text = part.get(_TEXT_KEYS.get(part_type))
        if isinstance(text, str):
            return text
    raise RequestError("must be a text, JSON, image or video part, with its content", param=param)
