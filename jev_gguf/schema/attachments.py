"""Normalizes every accepted media syntax in a request to one media list, and to in-text markers (see markers.py)."""

import binascii
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes

from PIL import Image

from jev_gguf.errors import MediaError
from jev_gguf.schema import limits, markers
from jev_gguf.schema.request import (
    FrameList,
    FrameSampling,
    ImageInput,
    Json,
    Location,
    Media,
    MediaSource,
    Option,
    Question,
    VideoFile,
)
from jev_gguf.schema.unknown_fields import FieldSpec, UnknownFields
from jev_gguf.schema.validation import truncate_key, validate_json

_PLACEHOLDER_PATTERN = re.compile(r"<(image|video):([0-9]+)>")
_URL_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9+.-]{0,15}://")
_FILE_NAME_PATTERN = re.compile(r"[^\x00]{1,4096}\.[A-Za-z0-9]{2,5}")  # base64 has no dot
_BASE64_TRANSLATION = str.maketrans("-_", "+/", " \t\r\n")
_CONTENT_KEYS = ("data_base64", "base64", "data", "image", "image_url", "video", "video_url", "url", "path")
_IMAGE_PARTS = ("image_url", "input_image", "image")
_VIDEO_PARTS = ("video_url", "input_video", "video")
_UNSUPPORTED_PARTS = ("input_audio", "audio", "audio_url", "file", "input_file", "document")
_VIDEO_SETTINGS = ("num_frames", "fps", "start", "end")
_VIDEO_FIELDS = FieldSpec(
    (*_CONTENT_KEYS, *_VIDEO_SETTINGS, "frames", "type", "part", "format", "content_type", "media_type", "detail"),
    (*_VIDEO_SETTINGS, "frames"),
)
_CONTAINER_TYPES = (dict, list, tuple)
MAX_KEY_BYTES = 1024


class Attachments:
    """Collects one request's media and unknown fields. `uploads` are the file parts of a multipart body, by name."""

    def __init__(self, uploads: Mapping[str, bytes] | None = None) -> None:
        self.media: list[Media] = []
        self.unknown_fields = UnknownFields()
        self._uploads = dict(uploads or {})
        self._frame_count = 0

    def add(self, item: Any, param: str, kind: str | None = None) -> str:
        """Add an image or a video in any accepted syntax, and return its marker."""
        if len(self.media) == limits.MAX_MEDIA:
            raise MediaError(f"exceeds the limit of {limits.MAX_MEDIA} images and videos per request; split it", param)
        fields = item if isinstance(item, dict) else {}
        kind = kind or fields.get("type") or ("video" if "frames" in fields else "image")
        if kind not in ("image", "video"):
            raise MediaError('must be "image" or "video"; no other media type is supported', f"{param}.type")
        media = self._parse_video(item, param) if kind == "video" else ImageInput(self._parse_source(item, param))
        self.media.append(media)
        return markers.make_media_marker(len(self.media) - 1)

    def add_file(self, item: Any, param: str) -> str:
        """Like `add`, but the item is a video if its `content_type` or data URL is `video/*`, and else an image."""
        type_hint = item.get("content_type") or item.get("url") if isinstance(item, dict) else item
        is_video = isinstance(type_hint, str) and type_hint[:11].removeprefix("data:").startswith("video/")
        return self.add(item, param, "video" if is_video else "image")

    def collect_media(self) -> tuple[Media, ...]:
        """Return the added media. Raises MediaError if no item references one of the uploads."""
        if self._uploads:
            name = next(iter(self._uploads))
            message = f'no asset references this part; add {{"type": "image", "part": "{name}"}} to "assets"'
            raise MediaError(message, name)
        return tuple(self.media)

    def _parse_video(self, item: Any, param: str) -> Media:
        fields: dict[str, Any] = item if isinstance(item, dict) else {}
        if isinstance(item, list):
            fields = {"frames": item}
        self.unknown_fields.check_fields(fields, _VIDEO_FIELDS, param)
        # Sampling settings may also be in the nested object that contains the URL.
        for key in _CONTENT_KEYS:
            nested_fields = fields.get(key)
            if isinstance(nested_fields, dict):
                self.unknown_fields.check_fields(nested_fields, _VIDEO_FIELDS, f"{param}.{key}")
                fields = {name: nested_fields[name] for name in _VIDEO_SETTINGS if name in nested_fields} | fields
        if fields.get("frames") is None:
            sampling = _parse_sampling(fields, param)
            return VideoFile(self._parse_source(item, param), sampling)
        frames = fields["frames"]
        if not isinstance(frames, list) or not 2 <= len(frames) <= limits.MAX_FRAMES:
            raise MediaError(
                f"must list 2 to {limits.MAX_FRAMES} frames; send one frame as an image", f"{param}.frames"
            )
        for key, neutral_values in {"start": (None, 0), "end": (None,), "num_frames": (None, len(frames))}.items():
            if fields.get(key) not in neutral_values:
                message = (
                    "applies only to a video file, and a list of frames is read in full; send only the frames to use"
                )
                raise MediaError(message, f"{param}.{key}")
        self._frame_count += len(frames)
        if self._frame_count > limits.MAX_REQUEST_FRAMES:
            raise MediaError(f"exceeds the limit of {limits.MAX_REQUEST_FRAMES} frames per request; split it", param)
        sources = tuple(self._parse_source(frame, f"{param}.frames.{index}") for index, frame in enumerate(frames))
        return FrameList(param, sources, _parse_positive_number(fields, "fps", param) or 1.0)

    def _parse_source(self, item: Any, param: str) -> MediaSource:
        if isinstance(item, dict) and item.get("part") is not None:
            if not isinstance(item["part"], str) or item["part"] not in self._uploads:
                raise MediaError("does not name an unused file part of a multipart body", f"{param}.part")
            return MediaSource(param, self._uploads.pop(item["part"]))
        key = None
        for _ in range(2):  # {"image_url": {"url": ...}} is the deepest accepted nesting
            if isinstance(item, dict):
                key = next((key for key in _CONTENT_KEYS if item.get(key) is not None), None)
                item = item.get(key)
        if isinstance(item, bytes | Path | Image.Image):
            return MediaSource(param, item)
        if not isinstance(item, str):
            raise MediaError('needs its content: a data URL or base64 string, alone or under "data" or "url"', param)
        if item[:5].lower() == "data:":
            header, _, payload = item.partition(",")
            validate_json(payload, param)
            if ";base64" in header.lower():
                return MediaSource(param, _decode_base64(payload, param))
            if payload.count("%") > limits.MAX_VALUES:  # each escape takes as much time and memory as a JSON value
                raise MediaError("is too long for a percent-encoded data URL; encode it as base64", param)
            return MediaSource(param, unquote_to_bytes(payload))
        if _URL_PATTERN.match(item) or key == "path" or _FILE_NAME_PATTERN.fullmatch(item):
            validate_json(item, param)
            return MediaSource(param, Location("url" if _URL_PATTERN.match(item) else "path", item))
        return MediaSource(param, _decode_base64(item, param))

    def extract_media_part(self, part: dict[str, Any], param: str) -> str | None:
        """Add a message's media part and return its marker. Return None for any other part."""
        kind = part.get("type")
        if kind in _UNSUPPORTED_PARTS:
            raise MediaError(
                f"a part of type {kind} cannot be read; send text, images or video", param, "unsupported_media"
            )
        if kind not in _IMAGE_PARTS + _VIDEO_PARTS:
            return None
        content = part.get(kind, part.get("source", part))
        if kind in _IMAGE_PARTS:
            return self.add(content, param, "image")
        # Clients put a video's sampling settings next to its URL, or next to the part's type.
        if not isinstance(content, dict):
            content = {"frames": content} if isinstance(content, list) else {"data": content}
        return self.add({key: part[key] for key in _VIDEO_SETTINGS if key in part} | content, param, "video")

    def extract_media_parts(self, state: Json, param: str, *, is_content: bool = False) -> Json:
        """Replace the media parts of chat messages with markers, so that no base64 reaches the prompt as text."""
        if isinstance(state, list | tuple):
            return [
                self.extract_media_parts(item, f"{param}.{index}", is_content=is_content)
                if isinstance(item, _CONTAINER_TYPES)
                else item
                for index, item in enumerate(state)
            ]
        if not isinstance(state, dict):
            return state
        # Outside a message's content, {"type": "image", ...} may be ordinary user data.
        marker = self.extract_media_part(state, param) if is_content or _has_data_url(state) else None
        if marker:
            return marker
        return {
            key: self.extract_media_parts(
                value, f"{param}.{truncate_key(key)}", is_content=key == "content" and "role" in state
            )
            if isinstance(value, _CONTAINER_TYPES)
            else value
            for key, value in state.items()
        }

    def replace_placeholders(self, media: list[Any], state: Json, questions: tuple[Question, ...]) -> Json:
        """Add the items of a request's `media` field, and return `state` with their placeholders replaced by markers.

        This is the qev API's syntax: each item appears once in `state`, in order, as <image:N> or <video:N>.
        """
        pending = []  # (placeholder, marker) pairs
        for index, item in enumerate(media):
            marker = self.add(item, f"media.{index}")
            kind = "image" if isinstance(self.media[-1], ImageInput) else "video"
            pending.append((f"<{kind}:{index + 1}>", marker))
        # The messages name no field, because the rerank API reports `state` as `query`, and `questions` as `documents`.
        rule = "each item of media must appear once in this field, in order, numbered from 1 over the whole list"

        def replace_placeholder(match: re.Match[str]) -> str:
            if not pending or match[0] != pending[0][0]:
                expected = pending[0][0] if pending else "no further placeholder"
                raise MediaError(f"found {match[0][:24]} but expected {expected}; {rule}", "state", "media_placeholder")
            return pending.pop(0)[1]

        def reject_placeholder(text: str) -> str:
            if _PLACEHOLDER_PATTERN.search(text):
                message = 'contains a media placeholder, which this field does not support; use "assets" instead'
                raise MediaError(message, "questions", "media_placeholder")
            return text

        state = map_strings(state, lambda text: _PLACEHOLDER_PATTERN.sub(replace_placeholder, text), keys=True)
        if pending:
            raise MediaError(f"does not contain {pending[0][0]}; {rule}", "state", "media_placeholder")
        for question in questions:
            option_texts = [[option.key, option.description] for option in question.options]
            map_strings([question.instructions, option_texts], reject_placeholder, keys=True)
        return state

    def replace_asset_keys(
        self, assets: dict[str, Any], state: Json, questions: tuple[Question, ...]
    ) -> tuple[Json, tuple[Question, ...]]:
        """Add the Jev API's `assets`, and replace each occurrence of a key in a string value with its marker."""
        validate_json(dict.fromkeys(assets), "assets")
        if not all(key.strip() and len(key.encode()) <= MAX_KEY_BYTES for key in assets):
            raise MediaError(f"a key must not be blank or longer than {MAX_KEY_BYTES} bytes", "assets")
        marker_by_key = {key: self.add(item, f"assets.{key}") for key, item in assets.items()}

        def map_texts(transform: Callable[[str], str]) -> tuple[Json, tuple[Question, ...]]:
            return map_strings(state, transform), tuple(
                _map_question_strings(question, transform) for question in questions
            )

        def collect_text(text: str) -> str:
            texts.append(text)
            return text

        texts: list[str] = []
        map_texts(collect_text)
        replaced_texts, unused_keys = markers.insert_markers(texts, marker_by_key)
        if unused_keys:
            raise MediaError("is not used; write its key in the request's text", f"assets.{unused_keys[0]}")
        replaced_iterator = iter(replaced_texts)
        return map_texts(lambda _: next(replaced_iterator))


def map_strings(value: Json, transform: Callable[[str], str], *, keys: bool = False) -> Json:
    """Return a copy of a JSON value with `transform` applied to each string, in document order."""
    if isinstance(value, str):
        return transform(value)
    if isinstance(value, list | tuple):
        return [map_strings(item, transform, keys=keys) for item in value]
    if isinstance(value, dict):
        return {transform(key) if keys else key: map_strings(item, transform, keys=keys) for key, item in value.items()}
    return value


def _map_question_strings(question: Question, transform: Callable[[str], str]) -> Question:
    """Apply `transform` to the strings of the instructions, and then of the option descriptions."""
    instructions = map_strings(question.instructions, transform)
    options = tuple(Option(option.key, map_strings(option.description, transform)) for option in question.options)
    return replace(question, instructions=instructions, options=options)


def _parse_sampling(fields: dict[str, Any], param: str) -> FrameSampling:
    frame_count = fields.get("num_frames")
    if frame_count is not None and (type(frame_count) is not int or not 2 <= frame_count <= limits.MAX_FRAMES):
        raise MediaError(f"must be an integer from 2 to {limits.MAX_FRAMES}", f"{param}.num_frames")
    start = 0.0 if fields.get("start") == 0 else (_parse_positive_number(fields, "start", param) or 0.0)
    end = _parse_positive_number(fields, "end", param)
    if end is not None and end <= start:
        raise MediaError('must be later than "start"; both are in seconds', f"{param}.end")
    return FrameSampling(frame_count, _parse_positive_number(fields, "fps", param), start, end)


def _parse_positive_number(fields: dict[str, Any], key: str, param: str) -> float | None:
    value = fields.get(key)
    if value is None:
        return None
    if type(value) not in (int, float) or not 1e-6 <= value <= 1e6:
        raise MediaError("must be a positive number, from 0.000001 to 1000000", f"{param}.{key}")
    return float(value)


def _has_data_url(part: dict[str, Any]) -> bool:
    content = part.get("image_url") or part.get("video_url")
    url = content.get("url") if isinstance(content, dict) else content
    return isinstance(url, str) and url.startswith("data:")


def _decode_base64(text: str, param: str) -> bytes:
    try:
        text = text.translate(_BASE64_TRANSLATION).rstrip("=")
        return binascii.a2b_base64(text + "=" * (-len(text) % 4), strict_mode=True)
    except ValueError:
        raise MediaError("is not valid base64; encode the file's bytes again", param) from None
