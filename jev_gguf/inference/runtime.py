"""A loaded model: its weights, vision encoder, prompt format and engine, freed in reverse order of loading."""

import dataclasses
import logging
from contextlib import ExitStack
from typing import NamedTuple

from jev_gguf.errors import ModelError
from jev_gguf.formats.detection.detect import detect_format
from jev_gguf.gguf_header import read_header
from jev_gguf.inference import calibrations
from jev_gguf.inference.engine_factory import create_engine
from jev_gguf.inference.fingerprint import compute_digest
from jev_gguf.inference.loading import LoadConfig, load_text_model, load_vision_encoder
from jev_gguf.inference.scoring.pmi import BaselineCache
from jev_gguf.inference.scoring.registry import ReadoutConfig
from jev_gguf.llama import backend, devices
from jev_gguf.llama.kernels.dispatch import choose_kernels
from jev_gguf.media.sources import MediaAllowlist
from jev_gguf.models import ModelFiles
from jev_gguf.models.sidecars import collect_model_names, find_sidecar_files
from jev_gguf.placement import planner
from jev_gguf.settings import LETTERS, Settings

log = logging.getLogger(__name__)


class ModelInfo(NamedTuple):
    name: str
    created: int  # the model file's mtime, in seconds since the epoch
    format: str
    vision: bool
    max_options: int
    max_input_tokens: int
    max_image_tokens: int


class Stats(NamedTuple):
    tokens_computed: int
    padding_tokens: int
    forward_passes: int
    graphs_reused: int
    snapshots_saved: int
    snapshots_restored: int
    images_encoded: int
    sequences_busy: int
    cache_bytes: int

    def subtract(self, previous: Stats) -> Stats:
        """Return the counters' increase since `previous`, with the gauges unchanged."""
        delta = Stats(*(value - previous_value for value, previous_value in zip(self, previous, strict=True)))
        return delta._replace(sequences_busy=self.sequences_busy, cache_bytes=self.cache_bytes)


class Runtime:
    def __init__(self, files: ModelFiles, settings: Settings) -> None:
        self.files = files
        self._settings = settings
        media_allowlist = MediaAllowlist.from_settings(settings)
        self.header = read_header(files.model)
        self.projector_header = read_header(files.mmproj) if files.mmproj else None
        self.detected_format = detect_format(
            self.header, collect_model_names(self.header), find_sidecar_files(self.header), settings.format
        )
        planner_settings = settings
        if self.detected_format.reads_hidden_state:
            if self.header.architecture not in planner.LABEL_HEAD_ARCHITECTURES:
                raise ModelError(
                    f"{self.detected_format.name} has a custom head or no logit soft cap, which needs a Qwen3.5 or "
                    f"Gemma 4 model, and {files.name} is {self.header.architecture}; check --format"
                )
            planner_settings = dataclasses.replace(settings, head="labels")
        fitted_files = calibrations.load_fitted_files(files, self.header, settings)
        backend.init_backend()
        placement = planner.plan_placement(self.header, self.projector_header, planner_settings, devices.iter_gpus())
        self.kernels = choose_kernels(settings.kernels)
        log.info("CPU kernels: %s.", self.kernels)
        config = LoadConfig(
            files.name,
            self.header,
            self.projector_header,
            self.detected_format,
            fitted_files,
            self.kernels,
            media_allowlist,
            settings,
        )
        while True:
            placement = dataclasses.replace(placement, custom_kernels=self.kernels.library is not None)
            description = planner.describe_placement(placement, self.header, self.projector_header, planner_settings)
            gpu_description = f" on {' and '.join(placement.tensor_split)}" if placement.tensor_split else ""
            log.info("Loading %s%s: %s.", files.name, gpu_description, description)
            try:
                with ExitStack() as resources:
                    text_model = load_text_model(config, placement, resources)
                    vision_encoder = load_vision_encoder(config, text_model, placement, resources)
                    self.placement = vision_encoder.placement if vision_encoder else placement
                    cache_bytes = settings.cache_bytes - (vision_encoder.cache_bytes if vision_encoder else 0)
                    loaded_engine = create_engine(config, text_model, self.placement, cache_bytes, resources)
                    self._resources = resources.pop_all()
                break
            except MemoryError as error:
                smaller_placement = planner.shrink_placement(placement, self.header, planner_settings)
                if smaller_placement is None:
                    raise ModelError(
                        f"{files.name} does not load ({error}); try a smaller --quant or --context"
                    ) from None
                log.warning("Out of memory (%s); retrying with a smaller placement.", error)
                placement = smaller_placement

        self.weight_files = text_model.weight_files
        self.vision_id = text_model.vision_id
        self.readout_registry = text_model.readout_registry
        self.compiler = self.readout_registry.configs[LETTERS].compiler
        self.baseline_cache = BaselineCache()
        self.vision = vision_encoder.vision if vision_encoder else None
        self.media_processor = vision_encoder.media_processor if vision_encoder else None
        self.runner = loaded_engine.runner
        self.engine = loaded_engine.engine
        self.returns_hidden_states = loaded_engine.returns_hidden_states

    def close(self) -> None:
        self._resources.close()

    def get_info(self, readout_config: ReadoutConfig) -> ModelInfo:
        return ModelInfo(
            name=self.files.name,
            created=int(self.files.model.stat().st_mtime),
            format=self.compiler.format.name,
            vision=self.vision is not None,
            max_options=readout_config.compiler.format.max_options,
            max_input_tokens=self.compiler.max_tokens,
            max_image_tokens=(self.media_processor or self._settings).max_image_tokens,
        )

    def get_stats(self) -> Stats:
        """Return the current counters and gauges. Thread-safe, although they may be one scheduler step old."""
        scheduler = self.engine.scheduler
        images_encoded, embedding_cache_bytes = (
            (self.vision.encode_count, int(self.vision.cache.currsize)) if self.vision else (0, 0)
        )
        return Stats(
            tokens_computed=scheduler.tokens_computed,
            padding_tokens=scheduler.padding_tokens,
            forward_passes=self.runner.forward_passes,
            graphs_reused=self.runner.graphs_reused,
            snapshots_saved=scheduler.pool.save_count,
            snapshots_restored=scheduler.pool.restore_count,
            images_encoded=images_encoded,
            sequences_busy=scheduler.pool.count_busy_sequences(),
            cache_bytes=scheduler.cache.used_bytes + embedding_cache_bytes,
        )

    def compute_fingerprint(self, readout_config: ReadoutConfig) -> str:
        """Hash everything that determines an answer. The device, batching policy and kernels affect only rounding."""
        settings, compiler = self._settings, readout_config.compiler
        parts = [compiler.render_sample_prompts(), compiler.format.labels, compiler.format.get_calibration(media=False)]
        parts += [readout_config.calibration, settings.debias, settings.debias_margin, settings.max_image_tokens]
        parts += [readout_config.linear_probes.dumps()] if readout_config.linear_probes else []
        return compute_digest(parts, self.weight_files.samples)
