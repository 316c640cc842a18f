"""Prompt cache isolation between clients. A response reveals cache hits, which would leak what another client sent.

A scope is a digest of a request's credential and cache salt. Requests that have neither share the empty scope.
"""

import hashlib

# OpenAI's `prompt_cache_key` partitions the cache as vLLM's `cache_salt` does.
SALT_FIELDS = ("cache_salt", "prompt_cache_key")


def derive_cache_scope(scope: bytes, **secrets: object) -> bytes:
    """Derive a sub-scope of `scope` for the requests with the same `secrets`. An empty secret counts as absent."""
    if not any(secrets.values()):
        return scope
    provided = [(name, secret) for name, secret in secrets.items() if secret]
    return hashlib.sha256(ascii((scope, provided)).encode()).digest()
