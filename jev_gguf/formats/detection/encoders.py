"""Rejects models that have no next-token logits: encoders, embedding models and diffusion models."""

import re
from collections.abc import Mapping
from typing import Any

from jev_gguf.errors import ModelError
from jev_gguf.gguf_header import Header

# Matches both a GGUF's `general.architecture` and a checkpoint's `model_type`.
_NOT_CAUSAL = re.compile(r"bert|electra|mpnet|bart|embedding|^(m|um|long)?t5|^(dream|llada|rnd1|clef)", re.IGNORECASE)
_EMBEDDING_POOLING = (1, 2, 3)  # mean, first token and last token, in enum llama_pooling_type


def reject_encoder_gguf(header: Header) -> None:
    if _NOT_CAUSAL.search(header.architecture) or header.get("attention.causal") is False:
        raise _make_non_causal_error(
            header.path.name, f"an encoder or another non-causal model ({header.architecture})"
        )
    if header.get("pooling_type") in _EMBEDDING_POOLING and header.get("decision.type") is None:
        raise _make_non_causal_error(header.path.name, "an embedding model")


def reject_encoder_checkpoint(name: object, config: Mapping[str, Any]) -> None:
    flat_config = {**config.get("text_config", {}), **config}
    model_type = str(config.get("model_type"))
    is_bidirectional = flat_config.get("use_bidirectional_attention") in (True, "all")
    is_non_causal = is_bidirectional or flat_config.get("is_causal") is False
    if _NOT_CAUSAL.search(model_type) or flat_config.get("is_encoder_decoder") or is_non_causal:
        raise _make_non_causal_error(name, f"an encoder or another non-causal model ({model_type})")


def _make_non_causal_error(name: object, model_description: str) -> ModelError:
    return ModelError(
        f"{name} is {model_description}, and jev-gguf needs the next-token logits of a causal model; "
        "serve it with llama-server, which llama-swap can run alongside this server"
    )
