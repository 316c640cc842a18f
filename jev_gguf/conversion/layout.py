"""Describes the metadata and tensors of the GGUF files to write, without reading any weights into memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from jev_gguf.conversion.checkpoint import LLAMA_CPP_HINT, Array, Checkpoint, Config
from jev_gguf.errors import ModelError

# A Python int is stored as u32 and a float as f32. Lists hold i32, f32, bool or strings.
type Fields = dict[str, bool | int | float | str | Sequence[bool | int | float | str]]


@dataclass(frozen=True)
class Tensor:
    """A GGUF tensor made of checkpoint `views`: stacked on a new first axis, or joined along axis 0 if `concatenate`.

    `transform` is applied to each view at write time and preserves its shape. `keep_f32` disables quantization.
    """

    name: str
    views: Sequence[Array]
    transform: Callable[[Array], Array] | None = None
    keep_f32: bool = False
    concatenate: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        view_shape: tuple[int, ...] = self.views[0].shape
        if self.concatenate:
            return sum(map(len, self.views)), *view_shape[1:]
        return view_shape if len(self.views) == 1 else (len(self.views), *view_shape)


@dataclass(frozen=True)
class GgufLayout:
    architecture: str
    fields: Fields
    tensors: list[Tensor]


@dataclass(frozen=True)
class ModelLayout:
    text: GgufLayout
    projector: GgufLayout | None
    format: str  # the default prompt format, stored as `jev.format`
    # llama.cpp's name for the pre-tokenizer, if the architecture overrides the one in tokenizer.json.
    pre_tokenizer: str | None = None


def add_key_prefix(prefix: str, fields: Fields) -> Fields:
    return {f"{prefix}.{key}": value for key, value in fields.items()}


def require_config_values(config: Config, origin: str = "config.json", /, **supported: object) -> None:
    """Reject a key that `config` sets to a value other than the one in `supported`: llama.cpp would ignore it."""
    for key, value in supported.items():
        if config.get(key) not in (None, value):
            raise ModelError(
                f"{origin} sets {key} to {config[key]!r}, and only {value!r} is supported; {LLAMA_CPP_HINT}"
            )


def get_rope_config(config: Config) -> Config:
    """Merge transformers 5's `rope_parameters` with the legacy `rope_scaling` and top-level RoPE keys."""
    legacy_config = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config}
    rope = {**legacy_config, **(config.get("rope_scaling") or {}), **(config.get("rope_parameters") or {})}
    return {"rope_type": rope.get("type", "default"), **rope}


def map_embeddings(checkpoint: Checkpoint, root: str, config: Config) -> Iterator[Tensor]:
    """Yield the token embeddings, and the LM head unless it is tied to them."""
    shape = config["vocab_size"], config["hidden_size"]
    yield Tensor("token_embd.weight", [checkpoint.consume_tensor(f"{root}.embed_tokens.weight", *shape)])
    is_tied = checkpoint.config.get("tie_word_embeddings") or config.get("tie_word_embeddings")
    if "lm_head.weight" in checkpoint or not is_tied:
        yield Tensor("output.weight", [checkpoint.consume_tensor("lm_head.weight", *shape)])


def map_feed_forward(
    checkpoint: Checkpoint, hf_prefix: str, gguf_prefix: str, hidden_size: int, intermediate_size: int, suffix: str = ""
) -> Iterator[Tensor]:
    for role, shape in (
        ("gate", (intermediate_size, hidden_size)),
        ("up", (intermediate_size, hidden_size)),
        ("down", (hidden_size, intermediate_size)),
    ):
        weight = checkpoint.consume_tensor(f"{hf_prefix}.{role}_proj.weight", *shape)
        yield Tensor(f"{gguf_prefix}.ffn_{role}{suffix}.weight", [weight])


def map_weight_and_bias(checkpoint: Checkpoint, hf_name: str, gguf_name: str, *shape: int) -> Iterator[Tensor]:
    """Yield the weight and bias of a vision encoder's linear layer or layer norm."""
    yield Tensor(f"{gguf_name}.weight", [checkpoint.consume_tensor(f"{hf_name}.weight", *shape)])
    yield Tensor(f"{gguf_name}.bias", [checkpoint.consume_tensor(f"{hf_name}.bias", shape[0])])


def build_projector_layout(projector_type: str, vision_fields: Fields, tensors: list[Tensor]) -> GgufLayout:
    fields: Fields = {"clip.has_vision_encoder": True, "clip.projector_type": projector_type, "clip.use_gelu": True}
    return GgufLayout("clip", fields | add_key_prefix("clip.vision", vision_fields), tensors)
