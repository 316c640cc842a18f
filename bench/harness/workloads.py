"""Benchmark request generation. A given seed produces the same sequence of distinct requests for every server."""

import base64
import functools
import io
import random
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

type Body = dict[str, Any]
WORDS = [
    *("invoice", "refund", "late", "parcel", "login", "crash", "charged", "twice", "please", "help", "order"),
    *("account", "blue", "screen", "manager", "cancel", "renew", "warranty", "address", "password", "broken"),
    *("thanks", "urgent", "week", "delivery", "missing", "card"),
]
WARM_UP_REQUEST: Body = {
    "model": "jev-latest",
    "state": "help",
    "questions": {"q": {"type": "noul", "instructions": "late?"}},
}
SHORT_REQUEST_TOKENS = 83  # in a "text" request to the random-weight model, excluding the template prefix
BASE_IMAGE_COUNT = 16  # cached JPEGs per image size, from which every distinct image is derived
# Request types of a load test. "mixed" is text of varying length, and "questions" is five questions on one text.
MODALITIES = ("text", "mixed", "questions", "image", "video")


@dataclass(frozen=True)
class Workload:
    timed_requests: list[Body]
    setup_requests: list[Body] = field(default_factory=list)  # sent first, untimed
    client_count: int = 1


class RequestGenerator:
    """Generates request bodies for /v1/systemone.

    `image_field` is the request field for images: "images" (llama-server, Ollama) or "media" (the qev server).
    """

    def __init__(self, seed: int | str, image_field: str = "images") -> None:
        self._rng = random.Random(seed)
        self._image_field = image_field

    def generate_text(self, word_count: int) -> str:
        return " ".join(self._rng.choices(WORDS, k=word_count)) + "."

    def make_text_request(self, state: str, question_count: int) -> Body:
        return {
            "model": "jev-latest",
            "state": state,
            "questions": {f"q{i}": self._make_question(i) for i in range(question_count)},
        }

    def make_image_request(self, question_count: int, size: tuple[int, int] = (640, 352)) -> Body:
        image_url = self._make_image_url(size)
        if self._image_field == "images":
            return self.make_text_request(self.generate_text(8), question_count) | {"images": [image_url]}
        media = [{"type": "image", "data": image_url}]
        return self.make_text_request(f"<image:1>{self.generate_text(8)}", question_count) | {"media": media}

    def make_video_request(self, question_count: int) -> Body:
        video = {"type": "video", "fps": 2, "frames": [self._make_image_url((320, 192)) for _ in range(4)]}
        if self._image_field == "images":
            return self.make_text_request(self.generate_text(8), question_count) | {"videos": [video]}
        return self.make_text_request(f"<video:1>{self.generate_text(8)}", question_count) | {"media": [video]}

    def make_load_request(self, modality: str) -> Body:
        """Generate one load-test request of the given `modality`."""
        if modality == "text":
            return self.make_text_request(self.generate_text(20), 1)
        if modality == "mixed":
            return self.make_text_request(self.generate_text(self._rng.randint(5, 90)), 1)
        if modality == "questions":
            return self.make_text_request(self.generate_text(self._rng.randint(100, 300)), 5)
        return self.make_image_request(1, (320, 224)) if modality == "image" else self.make_video_request(1)

    def make_workloads(self) -> dict[str, Workload]:
        state, lines = self.generate_text(500), [self.generate_text(24) for _ in range(23)]
        log_requests = [self.make_text_request("\n".join(lines[:count]), 2) for count in (20, 21, 22, 23)]
        return {
            "short": Workload([self.make_load_request("text") for _ in range(6)]),
            "short-8-clients": Workload([self.make_load_request("text") for _ in range(8)], client_count=8),
            "16-questions": Workload([self.make_text_request(self.generate_text(500), 16)]),
            "follow-up": Workload(
                [self.make_text_request(state, 2)],
                setup_requests=[self.make_text_request(state, 2), self.make_load_request("text")],
            ),
            "growing-log": Workload(log_requests[2:], setup_requests=log_requests[:2]),
            "image-10-questions": Workload([self.make_image_request(10)]),
        }

    def _make_question(self, index: int) -> Body:
        if index % 3 == 0:
            return {"type": "noul", "instructions": self.generate_text(8)}
        if index % 3 == 1:
            criteria = {word: self.generate_text(2) for word in self._rng.sample(WORDS, 4)}
            return {"type": "choice", "instructions": self.generate_text(8), "criteria": criteria}
        return {
            "type": "score",
            "instructions": self.generate_text(6),
            "criteria": [self.generate_text(1) for _ in range(3)],
        }

    def _make_image_url(self, size: tuple[int, int]) -> str:
        """Return the data URL of a distinct JPEG.

        It perturbs the quantization table of a cached JPEG, because encoding each image would slow the clients.
        """
        jpeg = bytearray(_encode_base_jpeg(self._rng.randrange(BASE_IMAGE_COUNT), size))
        table_offset = jpeg.index(b"\xff\xdb") + 5  # after the marker, the length and the table's id
        for index in range(table_offset, table_offset + 10):  # the lowest frequencies, which every image contains
            jpeg[index] += self._rng.randrange(5)
        return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


@functools.cache
def _encode_base_jpeg(seed: int, size: tuple[int, int]) -> bytes:
    file = io.BytesIO()
    Image.frombytes("RGB", (40, 22), random.Random(seed).randbytes(40 * 22 * 3)).resize(size).save(file, "JPEG")
    return file.getvalue()
