"""Creates the engine for a loaded model: its runner, its limits and its initial cost model for the device."""

from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from jev_gguf.engine.costs import CostModel, Costs
from jev_gguf.engine.limits import EngineLimits
from jev_gguf.engine.loop import Engine
from jev_gguf.engine.profiling import profile_run
from jev_gguf.engine.runner import OverlappedRunner, SequencesLostError
from jev_gguf.errors import ModelError
from jev_gguf.formats.base import Format
from jev_gguf.formats.reranker import HEAD_TENSOR, has_rank_head
from jev_gguf.gguf_header import Header
from jev_gguf.inference.loading import LoadConfig, LoadedTextModel
from jev_gguf.llama import weights
from jev_gguf.llama.batch import NO_MIXED_BATCH_ARCHITECTURES
from jev_gguf.llama.head import LabelHead, load_label_head, load_reranker_head
from jev_gguf.llama.placement import Placement
from jev_gguf.llama.runner import HIDDEN_STATE_ARCHITECTURES, LlamaRunner

# The costs that apply until the device has been profiled. `save` and `restore` are those of a sequence's KV snapshot.
ASSUMED_COSTS = Costs.from_token_counts(forward_overhead=64, save=128, restore=64)
# For `Placement.streams_weights`: every forward pass uploads weights to the GPU, regardless of its token count.
ASSUMED_STREAMING_COSTS = Costs.from_token_counts(forward_overhead=512, save=128, restore=64)


@dataclass(frozen=True)
class LoadedEngine:
    engine: Engine
    runner: LlamaRunner
    returns_hidden_states: bool  # `settings.hidden_states`, if the architecture supports it


def create_engine(
    config: LoadConfig, text_model: LoadedTextModel, placement: Placement, cache_bytes: int, resources: ExitStack
) -> LoadedEngine:
    """Create the llama.cpp context and start the engine. Raises MemoryError if `placement` does not fit in memory."""
    header, format = config.header, text_model.format
    supports_hidden_states = header.architecture in HIDDEN_STATE_ARCHITECTURES
    probe_widths = _get_hidden_probe_widths(text_model)
    runner = LlamaRunner(
        text_model.handle,
        placement,
        config.thread_count,
        format.labels.tokens,
        _select_label_head(header, format, placement),
        config.kernels,
        hidden_states=supports_hidden_states and (config.settings.hidden_states or bool(probe_widths)),
        pooled=has_rank_head(header) or format.option_end_token_id is not None,
    )
    resources.callback(runner.close)
    if probe_widths and (not supports_hidden_states or probe_widths != {runner.hidden_size}):
        raise ModelError(f"the learned file does not match the hidden state of {config.name}; rerun `jev-gguf learn`")
    engine = _start_engine(runner, text_model.handle, header.architecture, placement, cache_bytes)
    resources.callback(engine.close)
    return LoadedEngine(engine, runner, config.settings.hidden_states and supports_hidden_states)


def _get_hidden_probe_widths(text_model: LoadedTextModel) -> set[int]:
    """Return the input widths of the linear probes that take the hidden state."""
    readout_config = text_model.readout_registry.default_config
    probes = readout_config.linear_probes.probes if readout_config and readout_config.linear_probes else ()
    return {probe.weights.shape[1] for probe in probes if probe.feature_type == "hidden"}


def _select_label_head(header: Header, format: Format, placement: Placement) -> LabelHead | None:
    """Return the weight rows that map the final hidden state to label logits, or None to use llama.cpp's output.

    The rows come from a reranker's classifier, from `format.head_rows`, or from the LM head's rows of the label tokens.
    """
    label_ids = format.labels.tokens
    if has_rank_head(header):
        return load_reranker_head(header.tensors[HEAD_TENSOR], label_ids)
    if format.head_rows is not None:
        return LabelHead(format.head_rows)
    if not placement.label_head or format.option_end_token_id is not None:
        return None
    head = load_label_head(header, label_ids)
    return head if format.softcap else LabelHead(head.rows)


def _start_engine(runner: LlamaRunner, model: Any, architecture: str, placement: Placement, cache_bytes: int) -> Engine:
    batch_size, is_batched = min(placement.n_batch, placement.n_ctx), placement.policy == "batched"
    limits = EngineLimits(
        policy=placement.policy,
        max_sequences=placement.n_sequences,
        kv_capacity=placement.n_ctx,
        max_batch_tokens=batch_size,
        min_batch_tokens=batch_size if placement.gpu_layers and not is_batched else 0,
        # Equal lengths require padding tokens, which would corrupt a pooled embedding.
        needs_equal_lengths=is_batched and weights.is_recurrent(model) and not runner.pooled,
        supports_seq_rm=is_batched and weights.supports_seq_rm(model),
        supports_mixed_batch=is_batched and architecture not in NO_MIXED_BATCH_ARCHITECTURES,
        max_trie_branches=runner.max_trie_branches,
    )
    if placement.gpu_layers:
        runner.warm_up()
    # The serial policy uses only token counts, so it needs no profiling.
    cost_model = create_cost_model(runner, limits, placement) if is_batched else CostModel(Costs.from_token_counts())
    runner.forward_passes = runner.graphs_reused = 0  # exclude warm-up and profiling from the metrics
    return Engine(runner, limits, cost_model, cache_bytes)


def create_cost_model(runner: LlamaRunner, limits: EngineLimits, placement: Placement) -> CostModel:
    # With streamed weights, even one profiling pass would make loading or swapping the model too slow, so the costs
    # are measured on real requests instead.
    if placement.streams_weights:
        return CostModel(ASSUMED_STREAMING_COSTS, adaptive=True)
    cost_model = CostModel(ASSUMED_COSTS, adaptive=True)
    try:
        with closing(OverlappedRunner(runner, cost_model)) as timed_runner:
            profile_run(timed_runner, limits)
    except SequencesLostError as error:
        raise MemoryError(error) from error
    return cost_model
