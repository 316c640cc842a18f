"""Estimates of the buffers that llama.cpp allocates for a placement, computed from GGUF headers only."""

import math
import re
from dataclasses import dataclass

from jev_gguf.gguf_header import Header
from jev_gguf.llama.placement import Placement
from jev_gguf.media.sizes import ImageTokenLimits, get_projector_type

F16_BYTES, F32_BYTES = 2, 4
Q8_BLOCK_SIZE, Q8_BLOCK_BYTES = 32, 34
CONTEXT_ALIGNMENT = 256  # llama.cpp rounds n_ctx up to a multiple of this
OP_OFFLOAD_MIN_BATCH = 32  # from this batch size, llama.cpp copies host-resident weights to the GPU for an operation
# Architectures whose headers identify the sliding-window layers, which get a small KV cache. Others use the full n_ctx.
SLIDING_WINDOW_ARCHITECTURES = ("gemma4",)


@dataclass(frozen=True)
class BufferSizes:
    """Buffer sizes in bytes, for either the GPU or the host."""

    weights: int = 0
    kv: int = 0
    recurrent: int = 0
    compute: int = 0
    projector: int = 0  # the vision encoder's (mmproj) weights, plus its compute buffer for the largest image

    @property
    def total(self) -> int:
        return self.weights + self.kv + self.recurrent + self.compute + self.projector


@dataclass(frozen=True)
class LayerSizes:
    weight_bytes: int  # excluding expert tensors
    expert_bytes: int
    max_tensor_bytes: int
    kv_bytes_per_token: int  # at F16
    value_bytes_per_token: int  # the V part of `kv_bytes_per_token`
    state_bytes_per_sequence: int  # recurrent state
    is_sliding_window: bool


class MemoryEstimator:
    """Estimates the memory use of one model and its projector (mmproj). `image_tokens` is --max-image-tokens."""

    def __init__(self, model: Header, projector: Header | None = None, image_tokens: int = 0) -> None:
        self.model = model
        self.hidden_size = self._get_max_field("embedding_length")
        self.num_heads = self._get_max_field("attention.head_count")  # query heads
        self.head_size = self._get_max_field("attention.key_length") or self.hidden_size // max(self.num_heads, 1)
        self._value_head_size = self._get_max_field("attention.value_length") or self.head_size
        self.sliding_window = (
            self._get_max_field("attention.sliding_window") if model.architecture in SLIDING_WINDOW_ARCHITECTURES else 0
        )
        self.num_shared_kv_layers = self._get_max_field("attention.shared_kv_layers")
        # llama.cpp's layer count includes the output layer, and multi-token prediction layers that it does not load.
        self.total_layers = self._get_max_field("block_count") + 1
        self.layers = self._compute_layer_sizes(self.total_layers - 1 - self._get_max_field("nextn_predict_layers"))
        embedding = model.tensors.get("token_embd.weight")
        lm_head = model.tensors.get("output.weight", embedding)
        self.vocab_size = embedding.shape[-1] if embedding else 0
        self.lm_head_bytes = lm_head.nbytes if lm_head else 0
        self._has_fused_gate = any(".attn_qkv_gate." in name for name in model.tensors)
        self.has_tied_embeddings = lm_head is embedding
        self.non_layer_bytes = sum(
            tensor.nbytes for name, tensor in model.tensors.items() if not name.startswith("blk.")
        )
        token_limits = ImageTokenLimits.from_headers(model, projector) if projector else None
        # A non-causal image must fit in one batch.
        self.min_batch_size = token_limits.get_max_tokens(image_tokens) if token_limits else 0
        self.projector_bytes = (
            estimate_projector_bytes(projector, self.min_batch_size or image_tokens) if projector else 0
        )

    def _get_max_field(self, key: str) -> int:
        """Return the model's GGUF metadata value for `key`: its maximum if it is a per-layer list, or 0 if absent."""
        value = self.model.get(key, 0)
        return int(max(value, default=0) if isinstance(value, list) else value)

    def _compute_layer_sizes(self, layer_count: int) -> list[LayerSizes]:
        blocks: list[dict[str, int]] = [{} for _ in range(layer_count)]
        for name, tensor in self.model.tensors.items():
            match = re.fullmatch(r"blk\.(\d+)\.(.+)", name)
            if match and int(match[1]) < layer_count:
                blocks[int(match[1])][match[2]] = tensor.nbytes
        kv_heads = self.model.get("attention.head_count_kv", self.num_heads)
        sliding_pattern = self.model.get("attention.sliding_window_pattern") if self.sliding_window else None
        sliding_pattern = sliding_pattern or [False] * layer_count
        sliding_head_sizes = (
            self._get_max_field("attention.key_length_swa"),
            self._get_max_field("attention.value_length_swa"),
        )
        state_elements = (self._get_max_field("ssm.conv_kernel") - 1) * self.conv_channels + self.state_element_count
        layers = []
        for index, tensor_sizes in enumerate(blocks):
            is_recurrent = any(name.startswith("ssm_") for name in tensor_sizes)
            num_kv_heads = kv_heads[index] if isinstance(kv_heads, list) else kv_heads
            if is_recurrent or index >= layer_count - self.num_shared_kv_layers:
                num_kv_heads = 0
            key_size, value_size = (
                sliding_head_sizes if sliding_pattern[index] else (self.head_size, self._value_head_size)
            )
            expert_bytes = sum(size for name, size in tensor_sizes.items() if "_exps" in name)
            layers.append(
                LayerSizes(
                    weight_bytes=sum(tensor_sizes.values()) - expert_bytes,
                    expert_bytes=expert_bytes,
                    max_tensor_bytes=max(tensor_sizes.values(), default=0),
                    kv_bytes_per_token=num_kv_heads * (key_size + value_size) * F16_BYTES,
                    value_bytes_per_token=num_kv_heads * value_size * F16_BYTES,
                    state_bytes_per_sequence=state_elements * F32_BYTES if is_recurrent else 0,
                    is_sliding_window=sliding_pattern[index],
                )
            )
        return layers

    @property
    def conv_channels(self) -> int:
        group_count, state_size = self._get_max_field("ssm.group_count"), self._get_max_field("ssm.state_size")
        return self._get_max_field("ssm.inner_size") + 2 * group_count * state_size

    @property
    def state_element_count(self) -> int:
        """The size of one layer's SSM state for one sequence, excluding the convolution state."""
        return self._get_max_field("ssm.state_size") * self._get_max_field("ssm.inner_size")

    @property
    def sliding_window_bytes(self) -> int:
        """The F16 KV cache size of one sequence, summed over the sliding-window layers."""
        return self.sliding_window * sum(layer.kv_bytes_per_token for layer in self.layers if layer.is_sliding_window)

    @property
    def has_experts(self) -> bool:
        return any(layer.expert_bytes for layer in self.layers)

    @property
    def supports_q8_cache(self) -> bool:
        """Whether the K and V head sizes are multiples of the block size, as llama.cpp's Q8_0 KV cache requires."""
        return self.head_size % Q8_BLOCK_SIZE == 0 and self._value_head_size % Q8_BLOCK_SIZE == 0

    def estimate_buffers(self, placement: Placement) -> tuple[BufferSizes, BufferSizes]:
        """Return the GPU and host buffer sizes for `placement`."""
        # Layers are offloaded starting from the last. The input embedding always stays on the host.
        first_gpu_layer = max(self.total_layers - placement.gpu_layers, 0)
        host_layers, offloaded_layers = self.layers[:first_gpu_layer], self.layers[first_gpu_layer:]
        n_ctx = _align_context(placement.n_ctx)
        host_expert_bytes = sum(layer.expert_bytes for layer in offloaded_layers) if placement.cpu_experts else 0
        gpu_lm_head_bytes = self.lm_head_bytes if placement.gpu_layers and not placement.label_head else 0
        compute_bytes = self._estimate_compute_bytes(placement, n_ctx)
        streamed_tensor_sizes = [
            layer.max_tensor_bytes for layer in (self.layers if host_expert_bytes else host_layers)
        ]
        if placement.streams_weights and not gpu_lm_head_bytes and placement.n_sequences >= OP_OFFLOAD_MIN_BATCH:
            streamed_tensor_sizes.append(self.lm_head_bytes)
        hidden_state_bytes = (
            (placement.n_batch + placement.n_sequences) * self.hidden_size * F32_BYTES if placement.label_head else 0
        )

        def sum_buffers(
            layers: list[LayerSizes], extra_weight_bytes: int, compute_bytes: int, has_projector: bool
        ) -> BufferSizes:
            return BufferSizes(
                weights=extra_weight_bytes + sum(layer.weight_bytes + layer.expert_bytes for layer in layers),
                kv=sum(self._estimate_kv_bytes(layer, placement) for layer in layers),
                recurrent=placement.n_sequences * sum(layer.state_bytes_per_sequence for layer in layers),
                compute=compute_bytes,
                projector=placement.num_vision_encoders * self.projector_bytes if has_projector else 0,
            )

        gpu_compute_bytes = (
            compute_bytes + hidden_state_bytes + max(streamed_tensor_sizes, default=0) if placement.gpu_layers else 0
        )
        host_weight_bytes = (
            self.non_layer_bytes - (0 if self.has_tied_embeddings else gpu_lm_head_bytes) + host_expert_bytes
        )
        gpu_extra_bytes = gpu_lm_head_bytes - host_expert_bytes
        gpu_buffers = sum_buffers(offloaded_layers, gpu_extra_bytes, gpu_compute_bytes, placement.projector_on_gpu)
        host_buffers = sum_buffers(host_layers, host_weight_bytes, compute_bytes, not placement.projector_on_gpu)
        return gpu_buffers, host_buffers

    def estimate_gpu_layer_bytes(self, placement: Placement) -> list[int]:
        """Return the size of each layer that n_gpu_layers counts, in order, ending with the output layer."""
        sizes = [
            layer.weight_bytes
            + (0 if placement.cpu_experts else layer.expert_bytes)
            + self._estimate_kv_bytes(layer, placement)
            + placement.n_sequences * layer.state_bytes_per_sequence
            for layer in self.layers
        ]
        sizes += [0] * (self.total_layers - 1 - len(sizes))
        sizes.append(0 if placement.label_head else self.lm_head_bytes)
        return sizes[max(self.total_layers - placement.gpu_layers, 0) :]

    def _estimate_kv_bytes(self, layer: LayerSizes, placement: Placement) -> int:
        bytes_per_token = layer.kv_bytes_per_token
        if bytes_per_token and not placement.flash_attention:  # llama.cpp then pads every layer's V to the largest
            max_value_bytes = max(other_layer.value_bytes_per_token for other_layer in self.layers)
            bytes_per_token += max_value_bytes - layer.value_bytes_per_token
        num_cells = _align_context(placement.swa_cache_cells if layer.is_sliding_window else placement.n_ctx)
        f16_bytes = num_cells * bytes_per_token
        return f16_bytes if placement.kv_cache == "f16" else f16_bytes // F16_BYTES // Q8_BLOCK_SIZE * Q8_BLOCK_BYTES

    def _estimate_compute_bytes(self, placement: Placement, n_ctx: int) -> int:
        """Estimate the compute buffer: the attention mask, plus the live tensors of the most demanding block type.

        The live tensor counts follow llama.cpp's graphs, and were checked against the sizes that it logs on the CPU.
        """
        num_tokens, hidden_size = min(placement.n_batch, n_ctx), self.hidden_size
        query_size = self.num_heads * self.head_size
        key_size = self._get_max_field("attention.head_count_kv") * self.head_size
        attention_elements = num_tokens * (3 * hidden_size + 4 * query_size + 2 * key_size)
        if not placement.flash_attention:  # the scores of every attention head are materialized
            attention_elements += num_tokens * n_ctx * self.num_heads
        expert_size = self._get_max_field("expert_used_count") * (
            3 * self._get_max_field("expert_feed_forward_length") + hidden_size
        )
        feed_forward_elements = num_tokens * (
            5 * hidden_size + max(3 * self._get_max_field("feed_forward_length"), expert_size)
        )
        ssm_inner_size = self._get_max_field("ssm.inner_size")
        recurrent_elements = num_tokens * (5 * hidden_size + 2 * self.conv_channels + ssm_inner_size)
        if self._has_fused_gate:
            # The output of `attn_qkv_gate` contains the gate, so it stays live past the convolution.
            recurrent_elements += num_tokens * (self.conv_channels + ssm_inner_size)
        recurrent_elements += 2 * placement.n_sequences * self.state_element_count
        logit_elements = placement.max_outputs * self.vocab_size
        # The sliding-window cache has a separate mask.
        mask_width = n_ctx + (_align_context(placement.swa_cache_cells) if self.sliding_window else 0)
        mask_bytes = num_tokens * mask_width * (F16_BYTES if placement.flash_attention else F32_BYTES)
        peak_elements = max(attention_elements, feed_forward_elements, recurrent_elements, logit_elements)
        return mask_bytes + F32_BYTES * peak_elements


def _align_context(num_tokens: int) -> int:
    return math.ceil(num_tokens / CONTEXT_ALIGNMENT) * CONTEXT_ALIGNMENT


def estimate_projector_bytes(projector: Header, image_tokens: int) -> int:
    """Estimate the projector's weights plus its compute buffer for `image_tokens`, with flash attention."""
    hidden_size = projector.get("vision.embedding_length", 0)
    feed_forward_size = projector.get("vision.feed_forward_length", 0)
    if merge_size := projector.get("vision.spatial_merge_size"):
        num_patches = image_tokens * merge_size**2
    elif get_projector_type(projector) == "gemma4v":
        num_patches = image_tokens * projector.get("vision.projector.scale_factor", 3) ** 2
        feed_forward_size *= 3  # the feed-forward network is gated
    else:  # a fixed-resolution vision encoder, which runs once per tile
        num_patches = (projector.get("vision.image_size", 0) // projector.get("vision.patch_size", 1)) ** 2
    weight_bytes = sum(tensor.nbytes for tensor in projector.tensors.values())
    values_per_patch = 3 * projector.get("vision.patch_size", 0) ** 2
    # The pixels, their im2col copy, and the patch embeddings.
    patch_embedding_bytes = (F32_BYTES + F16_BYTES) * values_per_patch + F32_BYTES * hidden_size
    feed_forward_bytes = F32_BYTES * (3 * hidden_size + feed_forward_size)
    return weight_bytes + int(num_patches * max(patch_embedding_bytes, feed_forward_bytes))
