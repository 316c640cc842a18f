"""Chooses the best placement that fits in memory. An explicit flag fixes its parameter, and the others adapt."""

import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from jev_gguf.engine.continuations import MAX_TRIE_NODES
from jev_gguf.errors import ModelError
from jev_gguf.gguf_header import Header
from jev_gguf.llama.builds import explain_missing_gpu, is_gpu_expected
from jev_gguf.llama.placement import MAX_SEQUENCES, GpuDevice, Placement
from jev_gguf.placement.capacity import GIB, MARGIN_BYTES, compute_vram_budgets, get_host_memory_bytes, split_layers
from jev_gguf.placement.memory import MemoryEstimator
from jev_gguf.settings import KvCache, Settings

log = logging.getLogger(__name__)


class ContextParams(NamedTuple):
    n_ctx: int
    n_seq_max: int  # becomes `Placement.n_sequences`, so it excludes scratch sequences
    n_batch: int


DEFAULT_CONTEXT = 32768
# In order of preference. The last entry is the minimum, below which weights are moved off the GPU instead.
CONTEXT_PRESETS = (
    ContextParams(DEFAULT_CONTEXT, 32, 2048),
    ContextParams(DEFAULT_CONTEXT, 16, 2048),
    ContextParams(DEFAULT_CONTEXT, 16, 1024),
    ContextParams(DEFAULT_CONTEXT, 8, 1024),
    ContextParams(DEFAULT_CONTEXT, 4, 512),
    ContextParams(16384, 4, 512),
    ContextParams(8192, 4, 512),
    ContextParams(8192, 2, 512),
)
# Host-resident weights are uploaded in every forward pass, so a large batch gains more than one or two extra layers.
PARTIAL_OFFLOAD_PRESET = ContextParams(8192, 8, 1024)
SERIAL_BATCH_SIZE = 128
MIN_CONTEXT = 2048
# A second vision encoder overlaps host-side work on an image, which helps only if the GPU-side work is short.
SMALL_VISION_ENCODER_BYTES = GIB // 2
# The architectures that support `Placement.label_head`, which reads only the LM head's rows for the answer tokens.
LABEL_HEAD_ARCHITECTURES = ("qwen35", "qwen35moe", "gemma4")
# Total sliding-window KV cache for `Placement.scratch_sequences`. At least one such sequence is always allocated.
SCRATCH_SEQUENCE_BUDGET_BYTES = GIB // 4


def plan_placement(
    model: Header, projector: Header | None, settings: Settings, available_gpus: Iterable[GpuDevice]
) -> Placement:
    """Call `choose_placement`, and log a warning if a GPU that was requested or is expected goes unused."""
    gpus = select_candidate_gpus(MemoryEstimator(model, projector, settings.max_image_tokens), settings, available_gpus)
    placement = choose_placement(model, projector, settings, gpus)
    gpu_requested = settings.gpu_layers or settings.vram_bytes or settings.projector_device == "gpu"
    if settings.gpu_layers == 0:
        return placement
    if not gpus and (gpu_requested or is_gpu_expected()):
        log.warning("THE GPU IS NOT USED, so the model runs on the CPU. %s", explain_missing_gpu())
    elif gpus and not placement.gpu_layers:
        free_gib = max(compute_vram_budgets(gpus, settings.vram_bytes).values()) / GIB
        log.warning(
            "THE GPU IS NOT USED: %.1f GiB of free VRAM is too little. Free some, or use a smaller model.", free_gib
        )
    return placement


def select_candidate_gpus(
    estimator: MemoryEstimator, settings: Settings, available_gpus: Iterable[GpuDevice]
) -> list[GpuDevice]:
    """Return `available_gpus` up to the first that alone fits the best placement, or none for a CPU-only run.

    The later GPUs are not queried, because each query allocates VRAM.
    """
    if settings.gpu_layers == 0 and settings.projector_device != "gpu":
        return []
    best_placement = next(_iter_full_offload_placements(estimator, settings, cpu_experts=settings.cpu_experts))
    gpus = []
    for gpu in available_gpus:
        gpus.append(gpu)
        if split_layers(estimator, best_placement, compute_vram_budgets([gpu], None)):
            break
    return gpus


def choose_placement(
    model: Header, projector: Header | None, settings: Settings, gpus: Sequence[GpuDevice]
) -> Placement:
    if settings.head == "labels" and model.architecture not in LABEL_HEAD_ARCHITECTURES:
        raise ModelError(
            f"--head labels requires Qwen3.5 or Gemma 4, but the architecture is {model.architecture}; omit --head"
        )
    if (settings.sequences or 1) > MAX_SEQUENCES:
        raise ModelError(f"--sequences {settings.sequences} exceeds llama.cpp's limit of {MAX_SEQUENCES}; lower it")
    if settings.batch_size and (settings.sequences or 1) > settings.batch_size:
        raise ModelError(f"--sequences {settings.sequences} exceeds --batch-size {settings.batch_size}; lower it")
    estimator = MemoryEstimator(model, projector, settings.max_image_tokens)
    if settings.kv_cache == "q8_0" and not estimator.supports_q8_cache:
        raise ModelError("--kv-cache q8_0 requires an attention head size that is a multiple of 32; omit --kv-cache")
    free_vram = compute_vram_budgets(gpus, settings.vram_bytes)
    if gpus and settings.gpu_layers != 0:
        for placement, gpu_count in _iter_gpu_placements(estimator, settings, len(free_vram)):
            if layer_counts := split_layers(estimator, placement, dict(list(free_vram.items())[:gpu_count])):
                return _configure_pinning(estimator, replace(placement, tensor_split=layer_counts))
        if settings.gpu_layers:  # an explicit --gpu-layers overrides the safety margin
            max_free_bytes = max(free_vram.values())
            tensor_split = {
                name: size or 1 for name, size in free_vram.items() if size > MARGIN_BYTES or size == max_free_bytes
            }
            return _configure_pinning(estimator, replace(placement, tensor_split=tensor_split))
    use_gpu_projector = bool(gpus and projector and settings.projector_device == "gpu")
    for context_params in CONTEXT_PRESETS:
        placement = _build_placement(estimator, settings, 0, context_params, projector_on_gpu=use_gpu_projector)
        if estimator.estimate_buffers(placement)[1].total <= get_host_memory_bytes() - MARGIN_BYTES:
            break
    return replace(placement, tensor_split={next(iter(free_vram)): 0}) if use_gpu_projector else placement


def shrink_placement(placement: Placement, model: Header, settings: Settings) -> Placement | None:
    """Return the next placement to try after an allocation failure, or None. Explicit flags are never overridden."""
    estimator, min_preset = MemoryEstimator(model), CONTEXT_PRESETS[-1]
    if placement.num_vision_encoders > 1:
        return replace(placement, num_vision_encoders=1)
    batch_size = placement.n_batch if settings.batch_size else min(placement.n_batch, min_preset.n_batch)
    n_sequences = placement.n_sequences if settings.sequences else min(placement.n_sequences, 4)
    if (batch_size, n_sequences) != (placement.n_batch, placement.n_sequences):
        return replace(placement, n_batch=batch_size, n_sequences=n_sequences)
    if settings.context is None and placement.n_ctx > min_preset.n_ctx:
        return replace(placement, n_ctx=max(placement.n_ctx // 2, min_preset.n_ctx))
    if settings.sequences is None and placement.n_sequences > min_preset.n_seq_max:
        return replace(placement, n_sequences=min_preset.n_seq_max)
    if settings.projector_device is None and placement.projector_on_gpu:
        return replace(placement, projector_on_gpu=False)
    smallest_kv_cache = _list_kv_cache_types(estimator, settings)[-1]
    if placement.gpu_layers and placement.kv_cache != smallest_kv_cache:
        return replace(placement, kv_cache=smallest_kv_cache)
    if placement.gpu_layers and estimator.has_experts and not placement.cpu_experts:
        return _configure_pinning(estimator, replace(placement, cpu_experts=True))
    if settings.gpu_layers is None and placement.gpu_layers:
        gpu_layers = placement.gpu_layers - math.ceil(estimator.total_layers / 6)
        if gpu_layers > estimator.total_layers - len(estimator.layers):
            return _configure_pinning(estimator, replace(placement, gpu_layers=gpu_layers))
        on_cpu = _build_placement(estimator, settings, 0, min_preset, projector_on_gpu=placement.projector_on_gpu)
        return replace(on_cpu, tensor_split=placement.tensor_split) if placement.projector_on_gpu else on_cpu
    if settings.context is None and placement.n_ctx > MIN_CONTEXT:
        return replace(placement, n_ctx=max(placement.n_ctx // 2, MIN_CONTEXT))
    return None


def describe_placement(placement: Placement, model: Header, projector: Header | None, settings: Settings) -> str:
    """Summarize `placement` in one line."""
    estimator = MemoryEstimator(model, projector, settings.max_image_tokens)
    gpu_buffers, host_buffers = estimator.estimate_buffers(placement)
    gpu_layer_count = count_gpu_layers(estimator, placement)
    parts = [
        f"{gpu_layer_count} of {len(estimator.layers)} layers on the GPU" if placement.gpu_layers else "on the CPU"
    ]
    if placement.gpu_layers and len(placement.tensor_split) > 1:
        parts[0] += f" (across {len(placement.tensor_split)} GPUs)"
    if placement.cpu_experts:
        parts.append("experts on the CPU")
    if projector and (placement.gpu_layers or placement.projector_on_gpu):
        num_encoders = placement.num_vision_encoders
        projector_text = "projector" if num_encoders == 1 else f"{num_encoders} copies of the projector"
        parts.append(f"{projector_text} on the {'GPU' if placement.projector_on_gpu else 'CPU'}")
    if placement.label_head:
        parts.append("label rows of the head only")
    parts.append(f"context {placement.n_ctx}" + (" in a Q8_0 cache" if placement.kv_cache == "q8_0" else ""))
    batch_text = f"{placement.n_sequences} sequences in batches of {placement.n_batch}"
    parts.append("serial" if placement.policy == "serial" else batch_text)
    gpu_memory_text = f"{gpu_buffers.total / GIB:.1f} GiB of GPU and " if gpu_buffers.total else ""
    return f"{', '.join(parts)}; up to {gpu_memory_text}{host_buffers.total / GIB:.1f} GiB of host memory"


def count_gpu_layers(estimator: MemoryEstimator, placement: Placement) -> int:
    """Count the offloaded blocks. `gpu_layers` also counts the output layer and multi-token prediction layers."""
    return len(estimator.layers[max(estimator.total_layers - placement.gpu_layers, 0) :])


def _configure_pinning(estimator: MemoryEstimator, placement: Placement) -> Placement:
    """Pin streamed weights if enough host memory remains. Pinned memory uploads faster but cannot be paged out."""
    fits_in_host_memory = estimator.estimate_buffers(placement)[1].total <= 0.75 * get_host_memory_bytes()
    return replace(placement, pinned=placement.streams_weights and fits_in_host_memory)


def _iter_gpu_placements(
    estimator: MemoryEstimator, settings: Settings, max_gpu_count: int
) -> Iterator[tuple[Placement, int]]:
    """Yield placements in order of preference, each with the number of GPUs that it may use.

    The fallbacks are, in order: one vision encoder, smaller context parameters, the projector on the CPU, multiple
    GPUs, a Q8_0 KV cache, experts on the CPU, and finally layers on the CPU. A layer on the CPU has its KV cache
    there too, and a CPU reads a Q8_0 cache slowly, so partial offload returns to F16.
    """
    can_move_experts = estimator.has_experts and not settings.cpu_experts
    for cpu_experts in (False, True) if can_move_experts else (settings.cpu_experts,):
        for kv_cache, gpu_count in itertools.product(
            _list_kv_cache_types(estimator, settings), range(1, max_gpu_count + 1)
        ):
            for placement in _iter_full_offload_placements(estimator, settings, cpu_experts=cpu_experts):
                yield replace(placement, kv_cache=kv_cache), gpu_count
    if settings.gpu_layers is None:
        on_gpu = bool(estimator.projector_bytes) and settings.projector_device == "gpu"
        for context_params in (PARTIAL_OFFLOAD_PRESET, CONTEXT_PRESETS[-1]):
            for gpu_layers in range(estimator.total_layers - 1, estimator.total_layers - len(estimator.layers), -1):
                placement = _build_placement(
                    estimator, settings, gpu_layers, context_params, projector_on_gpu=on_gpu, cpu_experts=True
                )
                yield placement, max_gpu_count


def _iter_full_offload_placements(
    estimator: MemoryEstimator, settings: Settings, *, cpu_experts: bool
) -> Iterator[Placement]:
    """Yield placements that offload every layer, or --gpu-layers layers if that flag is set."""
    gpu_layers = min(settings.gpu_layers or estimator.total_layers, estimator.total_layers)
    projector_choices = [settings.projector_device == "gpu"] if settings.projector_device else [True, False]
    for on_gpu in projector_choices if estimator.projector_bytes else [False]:
        for context_params in CONTEXT_PRESETS:
            placement = _build_placement(
                estimator, settings, gpu_layers, context_params, projector_on_gpu=on_gpu, cpu_experts=cpu_experts
            )
            is_best_configuration = (
                context_params is CONTEXT_PRESETS[0] and placement.policy == "batched" and not placement.streams_weights
            )
            if on_gpu and is_best_configuration and estimator.projector_bytes <= SMALL_VISION_ENCODER_BYTES:
                yield replace(placement, num_vision_encoders=2)
            yield placement


def _list_kv_cache_types(estimator: MemoryEstimator, settings: Settings) -> list[KvCache]:
    """List KV cache types for a GPU, best first. Q8_0 requires llama.cpp's flash attention (the batched policy)."""
    if settings.kv_cache:
        return [settings.kv_cache]
    return ["f16", "q8_0"] if estimator.supports_q8_cache and settings.policy != "serial" else ["f16"]


def _build_placement(
    estimator: MemoryEstimator,
    settings: Settings,
    gpu_layers: int,
    context_params: ContextParams,
    *,
    projector_on_gpu: bool,
    cpu_experts: bool = False,
) -> Placement:
    model = estimator.model
    policy = settings.policy or ("batched" if gpu_layers else "serial")
    if policy == "serial" and settings.kv_cache == "q8_0":
        raise ModelError("--kv-cache q8_0 requires the batched policy; add --policy batched, or omit --kv-cache")
    # Layers that share another layer's KV cache run only for output tokens. `label_head` requests hidden states, which
    # would run them for every token.
    default_label_head = (
        bool(gpu_layers) and model.architecture in LABEL_HEAD_ARCHITECTURES and not estimator.num_shared_kv_layers
    )
    scratch_sequences = MAX_TRIE_NODES - 1
    if estimator.sliding_window_bytes:
        max_scratch_sequences = max(1, SCRATCH_SEQUENCE_BUDGET_BYTES // estimator.sliding_window_bytes)
        scratch_sequences = min(scratch_sequences, max_scratch_sequences)
    batch_size = context_params.n_batch
    if policy == "serial":  # it has no flash attention on a GPU, so the compute buffer grows quickly with n_batch
        batch_size = CONTEXT_PRESETS[-1].n_batch if gpu_layers else SERIAL_BATCH_SIZE
    return Placement(
        gpu_layers=gpu_layers,
        total_layers=estimator.total_layers,
        n_ctx=settings.context or min(context_params.n_ctx, model.get("context_length") or DEFAULT_CONTEXT),
        n_sequences=1 if policy == "serial" else settings.sequences or context_params.n_seq_max,
        n_batch=max(settings.batch_size or batch_size, estimator.min_batch_size),
        policy=policy,
        projector_on_gpu=projector_on_gpu,
        kv_cache=settings.kv_cache or "f16",
        cpu_experts=cpu_experts and estimator.has_experts,
        label_head=settings.head == "labels" if settings.head else default_label_head,
        scratch_sequences=scratch_sequences,
        sliding_window=estimator.sliding_window,
    )
