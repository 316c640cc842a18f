"""Request bodies: content encodings, multipart uploads, size limits and malformed input."""

import gzip
import json
from compression import zstd

import pytest

from jev_gguf.schema import limits
from tests.helpers import NOUL, encode_image, make_test_image

BODY = json.dumps({"state": "café", "questions": NOUL}, ensure_ascii=False).encode()
OVERSIZED_BODY = b" " * (limits.MAX_BODY_BYTES + 1)


def post_body(server, content, encoding=None, **options):
    return server.client.post(
        "/v1/systemone", content=content, headers={"Content-Encoding": encoding or "identity"}, **options
    )


@pytest.mark.parametrize(
    ("encoding", "content"),
    [
        (None, b"\xef\xbb\xbf" + BODY),
        ("gzip", gzip.compress(BODY)),
        ("X-GZIP", gzip.compress(BODY[:9]) + gzip.compress(BODY[9:])),
        ("zstd", zstd.compress(BODY[:9]) + zstd.compress(BODY[9:])),
    ],
    ids=range(4),
)
def test_content_encoding_does_not_change_answers(server, encoding, content):
    assert post_body(server, content, encoding).json()["answers"] == post_body(server, BODY).json()["answers"]


@pytest.mark.parametrize(
    ("encoding", "content", "status"),
    [
        (None, b"", 422),
        (None, BODY[:-1], 422),
        (None, b"[]", 422),
        (None, BODY.decode().encode("cp1252"), 422),
        (None, b"[" * 100_000, 422),
        (None, b'{"state": ' + b"9" * 5000 + b"}", 422),
        ("gzip", BODY, 400),
        ("gzip", gzip.compress(BODY)[:-5], 400),
        ("zstd", zstd.compress(BODY)[:-5], 400),
        ("br", BODY, 415),
        ("gzip, zstd", BODY, 415),
        (None, OVERSIZED_BODY, 413),
        (None, [OVERSIZED_BODY], 413),
        ("gzip", gzip.compress(OVERSIZED_BODY, 1), 413),
        ("zstd", zstd.compress(OVERSIZED_BODY), 413),
    ],
    ids=range(15),
)
def test_invalid_body_returns_status_and_standard_error_body(server, encoding, content, status):
    response = post_body(server, iter(content) if isinstance(content, list) else content, encoding)
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert response.headers["x-request-id"] == response.headers["x-typesafe-request-id"]
    assert "total;dur=" in response.headers["server-timing"]


def post_multipart(server, body, **files):
    return server.client.post("/v1/systemone", files={"request": (None, json.dumps(body), "application/json"), **files})


def test_multipart_request_part_may_exceed_form_field_limit(server):
    body = {"state": "a", "questions": NOUL, "assets": {"a": {"part": "one"}}, "padding": "x" * 2**21}
    assert post_multipart(server, body, one=("a.png", encode_image(make_test_image(1)))).status_code == 200


def test_multipart_rejects_unreferenced_upload(server):
    upload = ("a.png", encode_image(make_test_image(1)))
    response = post_multipart(server, {"state": "", "questions": NOUL}, unreferenced=upload)
    assert (response.status_code, response.json()["error"]["param"]) == (422, "unreferenced")


@pytest.mark.parametrize(
    "content_type", ["multipart/form-data", "multipart/form-data; boundary=b", "multipart/form-data; boundary=c"]
)
def test_multipart_rejects_malformed_body(server, content_type):
    truncated_body = b'--b\r\nContent-Disposition: form-data; name="request"\r\n\r\n' + BODY
    response = server.client.post("/v1/systemone", content=truncated_body, headers={"Content-Type": content_type})
    assert response.status_code == 422
