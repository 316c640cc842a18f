import pytest

from jev_gguf.common.auth import build_auth_headers
from jev_gguf.errors import JevError


@pytest.mark.parametrize("api_key", [None, "", " \n"])
def test_auth_headers_are_empty_for_blank_key(api_key):
    assert build_auth_headers(api_key) == {}


def test_auth_headers_strip_key_and_encode_it_as_utf8():
    assert build_auth_headers(" clé\n") == {b"Authorization": b"Bearer cl\xc3\xa9"}


def test_auth_headers_reject_non_printable_key():
    with pytest.raises(JevError, match="check --api-key"):
        build_auth_headers("a\r\nb")
