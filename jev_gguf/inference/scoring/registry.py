"""The readouts (scoring methods) of a loaded model, each with the model id that calibration and learned files store."""

from dataclasses import dataclass, replace

from jev_gguf.errors import ModelError
from jev_gguf.formats.base import Format
from jev_gguf.formats.compiler import Compiler
from jev_gguf.formats.detection.detect import build_readout_formats
from jev_gguf.formats.tokenizer import Tokenizer
from jev_gguf.inference import calibrations
from jev_gguf.inference.calibrations import FittedFile
from jev_gguf.inference.fingerprint import compute_digest
from jev_gguf.schema.calibration import Calibration
from jev_gguf.schema.learned import LinearProbes
from jev_gguf.settings import LETTERS, LETTERS_V1, NAMES, Settings


@dataclass(frozen=True)
class ReadoutConfig:
    """One readout of one model, with the calibration and linear probes that were fitted on it."""

    readout: str
    compiler: Compiler
    model_id: str  # a hash of the weights and the readout's prompt format; a calibration applies to one id
    calibration: Calibration | None = None
    linear_probes: LinearProbes | None = None


class ReadoutRegistry:
    """Holds a `ReadoutConfig` per supported readout, and selects the default one.

    A model trained on a fixed prompt format supports only `letters`. A general-purpose model supports every readout.
    """

    def __init__(
        self,
        format: Format,
        tokenizer: Tokenizer,
        context_length: int,
        weight_sample: bytes,
        vision_id: str | None,
        fitted_files: list[FittedFile],
        model_name: str,
        settings: Settings,
    ) -> None:
        """`weight_sample` excludes the projector, so that a calibration also applies with --mmproj none."""
        self.configs: dict[str, ReadoutConfig] = {}
        for readout, readout_format in build_readout_formats(format).items():
            compiler = Compiler(readout_format, tokenizer, context_length)
            model_id = compute_digest([compiler.render_sample_prompts(), readout_format.labels], [weight_sample])
            self.configs[readout] = ReadoutConfig(readout, compiler, model_id)
        # The default set by the format, --readout or a fitted file. If None, the readout check selects it.
        self.default_config: ReadoutConfig | None = None
        if settings.readout and self.find(settings.readout) is None:
            raise ModelError(
                f"{model_name} uses the {format.name} format, whose prompt is fixed and supports only "
                "--readout letters; remove --readout, or add --format chat"
            )
        model_ids = {readout: config.model_id for readout, config in self.configs.items()}
        default_readout: str | None = LETTERS
        if NAMES in model_ids:
            default_readout = settings.readout or calibrations.find_fitted_readout(fitted_files, model_ids)
        calibration, linear_probes = calibrations.select_fitted_files(
            fitted_files, model_name, default_readout or LETTERS, model_ids, vision_id, settings
        )
        if default_readout:
            self.default_config = replace(
                self.configs[default_readout], calibration=calibration, linear_probes=linear_probes
            )
            self.configs[default_readout] = self.default_config

    def find(self, readout: str) -> ReadoutConfig | None:
        """Return the config of `readout`, or None if the model does not support it."""
        # A fixed prompt format is the same in every release, so its `letters` config also serves as `letters-v1`.
        if readout == LETTERS_V1 and readout not in self.configs:
            readout = LETTERS
        return self.configs.get(readout)
