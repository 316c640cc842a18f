"""Loaders for the text model and the vision encoder. Each registers its cleanup on the caller's `resources`."""

import dataclasses
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from jev_gguf.errors import ModelError, RequestError
from jev_gguf.formats.base import Format
from jev_gguf.formats.detection.detect import DetectedFormat, build_format
from jev_gguf.formats.tokenizer import Tokenizer
from jev_gguf.gguf_header import Header
from jev_gguf.inference.calibrations import FittedFile
from jev_gguf.inference.fingerprint import WeightFiles, compute_digest
from jev_gguf.inference.scoring.registry import ReadoutRegistry
from jev_gguf.llama import backend, weights
from jev_gguf.llama.kernels.dispatch import Kernels
from jev_gguf.llama.placement import Placement
from jev_gguf.llama.vision import VisionProcessor
from jev_gguf.llama.vision_encoder import VisionEncoder, VisionEncoderOptions
from jev_gguf.llama.vocabulary import LlamaVocabulary
from jev_gguf.media.processor import MediaProcessor, VisionConfig
from jev_gguf.media.sources import MediaAllowlist
from jev_gguf.placement.memory import estimate_projector_bytes
from jev_gguf.settings import Settings

EMBEDDING_CACHE_FRACTION = 0.25  # the fraction of --cache that stores image embeddings
NON_CAUSAL_IMAGE_BATCH_SIZE = 1280  # an image with non-causal attention must fit in one batch


@dataclass(frozen=True)
class LoadConfig:
    """The inputs of a model load. After an out-of-memory error, the load is retried with only `Placement` changed."""

    name: str
    header: Header
    projector_header: Header | None
    detected_format: DetectedFormat
    fitted_files: list[FittedFile]
    kernels: Kernels
    media_allowlist: MediaAllowlist
    settings: Settings

    @property
    def thread_count(self) -> int:
        return self.settings.threads or backend.count_physical_cores()


@dataclass(frozen=True)
class LoadedTextModel:
    handle: Any  # llama_model *
    weight_files: WeightFiles
    vision_id: str | None  # a hash of the projector's weights and `max_image_tokens`
    format: Format  # the prompt format
    readout_registry: ReadoutRegistry


@dataclass(frozen=True)
class LoadedVisionEncoder:
    vision: VisionProcessor
    media_processor: MediaProcessor
    cache_bytes: int  # the part of `settings.cache_bytes` that is reserved for image embeddings
    placement: Placement  # with a larger batch size if non-causal images need it


def load_text_model(config: LoadConfig, placement: Placement, resources: ExitStack) -> LoadedTextModel:
    """Load the weights and build the prompt formats. Raises MemoryError if `placement` does not fit in memory."""
    header, projector_header, settings = config.header, config.projector_header, config.settings
    weight_files = WeightFiles([header, projector_header] if projector_header else [header])
    resources.callback(weight_files.close)
    handle = weights.load_weights(header, placement)
    resources.callback(weights.free_weights, handle)
    tokenizer = Tokenizer(LlamaVocabulary(handle, header.fields.get("tokenizer.ggml.pre")))
    # A calibration or learned file fitted on images is valid only for the same projector and `max_image_tokens`.
    vision_id = compute_digest([settings.max_image_tokens], weight_files.samples[1:]) if projector_header else None
    try:
        format = build_format(config.detected_format, header, tokenizer, settings)
        readout_registry = ReadoutRegistry(
            format,
            tokenizer,
            placement.n_ctx,
            weight_files.samples[0],
            vision_id,
            config.fitted_files,
            config.name,
            settings,
        )
    except RequestError as error:  # from the sample prompts that validate the format
        raise ModelError(error.reason) from None
    return LoadedTextModel(handle, weight_files, vision_id, format, readout_registry)


def load_vision_encoder(
    config: LoadConfig, text_model: LoadedTextModel, placement: Placement, resources: ExitStack
) -> LoadedVisionEncoder | None:
    """Load the mmproj file, or return None if there is none. Raises MemoryError if `placement` does not fit."""
    projector_header = config.projector_header
    if projector_header is None:
        return None
    vision_config = VisionConfig.from_headers(config.header, projector_header)
    cache_bytes = int(config.settings.cache_bytes * EMBEDDING_CACHE_FRACTION)
    on_gpu = placement.projector_on_gpu
    options = VisionEncoderOptions(
        device_name=next(iter(placement.tensor_split)) if on_gpu else None,
        min_free_bytes=estimate_projector_bytes(projector_header, image_tokens=64),
        num_threads=config.thread_count,
        presized=bool(vision_config.pixel_limits or vision_config.token_limits),
    )
    encoders = []
    for _ in range(placement.num_vision_encoders):
        encoder = VisionEncoder(projector_header.path, text_model.handle, config.kernels, options)
        encoders.append(resources.enter_context(closing(encoder)))
    vision = VisionProcessor(
        encoders, text_model.handle, cache_bytes, on_gpu=on_gpu, untiled=bool(vision_config.square_side)
    )
    resources.callback(vision.close)
    max_image_tokens = config.settings.max_image_tokens
    if not vision.causal:
        token_limits = vision_config.token_limits
        min_batch_size = token_limits.get_max_tokens(max_image_tokens) if token_limits else NON_CAUSAL_IMAGE_BATCH_SIZE
        placement = dataclasses.replace(placement, n_batch=max(placement.n_batch, min_batch_size))
        max_image_tokens = min(max_image_tokens, placement.n_batch)
    media_processor = MediaProcessor(
        vision, vision_config, config.media_allowlist, max_image_tokens=max_image_tokens, max_tokens=placement.n_ctx
    )
    if on_gpu:
        for encoder in encoders:
            encoder.warm_up(media_processor.get_max_image_size())
    return LoadedVisionEncoder(vision, media_processor, cache_bytes, placement)
