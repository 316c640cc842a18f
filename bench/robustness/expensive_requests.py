"""Requests that are cheap to send but could be expensive to reject. Bodies are built lazily."""

import base64
import gzip
import io
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from PIL import Image

MEGABYTE = 10**6
NOUL = {"q": {"type": "noul", "instructions": "Is it so?"}}  # a `questions` object with one yes/no question


@dataclass(frozen=True)
class ExpensiveRequest:
    make_body: Callable[[], bytes]
    expected_error: str  # a substring that the error response must contain
    query: str = ""  # the URL's query string
    encoding: str = "identity"  # the Content-Encoding header


def encode_request(state: Any = "", questions: Any = NOUL, **fields: Any) -> bytes:
    return json.dumps({"state": state, "questions": questions, **fields}, separators=(",", ":")).encode()


def encode_raw_state_request(text: bytes) -> bytes:
    """Return a request body whose `state` is `text`, which is already serialized JSON."""
    return encode_request(None).replace(b"null", text, 1)


def make_choice_questions(question_count: int, option_count: int, instructions: str = "Which?") -> dict[str, Any]:
    names = [f"option {i}" for i in range(option_count)]
    return {f"q{i}": {"type": "choice", "instructions": instructions, "criteria": names} for i in range(question_count)}


def encode_image_base64(image: Image.Image, format: str, **options: Any) -> str:
    file = io.BytesIO()
    image.save(file, format, **options)
    return base64.b64encode(file.getvalue()).decode()


def make_nested_pairs_body() -> bytes:
    return encode_raw_state_request(b"[" + b"[1,2]," * 10 * MEGABYTE + b"0]")


def make_frame_lists_body() -> bytes:
    return encode_request(videos=[{"frames": [encode_image_base64(Image.new("L", (64, 64)), "PNG")] * 512}] * 256)


EXPENSIVE_REQUESTS = {
    "60 MB of `[1,2],`": ExpensiveRequest(make_nested_pairs_body, "500000 JSON values"),
    "The same, as gzip": ExpensiveRequest(
        lambda: gzip.compress(make_nested_pairs_body(), 1), "500000 JSON values", encoding="gzip"
    ),
    "A million keys": ExpensiveRequest(
        lambda: encode_request(dict.fromkeys(map(str, range(MEGABYTE)))), "500000 JSON values"
    ),
    "490,000 short strings": ExpensiveRequest(lambda: encode_request(["<|"] * 490_000), "length in tokens"),
    "400,000 values, nested 60 levels deep": ExpensiveRequest(
        lambda: encode_raw_state_request(b"[" * 60 + b"1," * 400_000 + b"1" + b"]" * 60), "characters"
    ),
    "60 MB of long numbers": ExpensiveRequest(
        lambda: encode_raw_state_request(b"[" + (b"9" * 4000 + b",") * 15_000 + b"0]"), "characters"
    ),
    "60 MB of `<|`": ExpensiveRequest(lambda: encode_request("<|" * 30 * MEGABYTE), "characters"),
    "4 MB of `<|`": ExpensiveRequest(lambda: encode_request("<|" * 2 * MEGABYTE), "length in tokens"),
    # Which limit this exceeds first depends on the vocabulary's longest whitespace token; " over " matches either.
    "4 MB of whitespace": ExpensiveRequest(lambda: encode_request(" " * 4_193_000 + "x"), " over "),
    "4 MB of combining marks": ExpensiveRequest(lambda: encode_request("\u0301\u0323" * MEGABYTE), "length in tokens"),
    "60 MB of escaped quotes": ExpensiveRequest(lambda: encode_request('"' * 30 * MEGABYTE), "characters"),
    "A 3 MB key for a 300,000-item array": ExpensiveRequest(
        lambda: encode_request({"k" * 3 * MEGABYTE: [0] * 300_000}), "length in tokens"
    ),
    "A 60 MB question id with 255 options": ExpensiveRequest(
        lambda: encode_request("", {"k" * 60 * MEGABYTE: make_choice_questions(1, 255)["q0"]}), "characters"
    ),
    "1,024 questions of 255 options, `debias=full`": ExpensiveRequest(
        lambda: encode_request("", make_choice_questions(1024, 255)), "262144 tokens", "debias=full"
    ),
    "100 questions of 100 options, `debias=full`": ExpensiveRequest(
        lambda: encode_request("", make_choice_questions(100, 100)), "fewer rotations", "debias=full"
    ),
    "1,024 questions of 120 options": ExpensiveRequest(
        lambda: encode_request("", make_choice_questions(1024, 120)), "limit is 262144"
    ),
    "Nine 120-megapixel images": ExpensiveRequest(
        lambda: encode_request(images=[encode_image_base64(Image.new("1", (12_000, 10_000)), "PNG")] * 9), "pixels"
    ),
    "256 `assets` keys that nearly match a 4 MB state": ExpensiveRequest(
        lambda: encode_request("a" * 4 * MEGABYTE, assets={f"{'a' * 200}{i:03}": {"data": ""} for i in range(256)}),
        "keys to find",
    ),
    "256 videos of 512 frames": ExpensiveRequest(make_frame_lists_body, "frames"),
    "A 60 MB percent-encoded image": ExpensiveRequest(
        lambda: encode_request(images=["data:," + "%41" * 20 * MEGABYTE]), "base64"
    ),
}
