"""Builds the Authorization header for the CLI commands that call a server."""

from jev_gguf.errors import JevError


def build_auth_headers(api_key: str | None) -> dict[bytes, bytes]:
    """Return the Authorization header in UTF-8, as the server expects, or no header if `api_key` is blank."""
    key = (api_key or "").strip()
    if not key.isprintable():
        raise JevError("the API key has non-printable characters, which cannot be sent in a header; check --api-key")
    return {b"Authorization": f"Bearer {key}".encode()} if key else {}
