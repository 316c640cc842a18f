"""Local models: a GGUF file, a directory of GGUF files, or a checkpoint that is converted once into the cache."""

import logging
import shutil
from pathlib import Path

from jev_gguf.common.adapters import find_adapter_files, reject_adapter
from jev_gguf.errors import ModelError
from jev_gguf.formats.detection.encoders import reject_encoder_gguf
from jev_gguf.formats.sidecar_files import SidecarFiles
from jev_gguf.gguf_header import Header, read_header
from jev_gguf.models import cache, filenames, manifests
from jev_gguf.models.manifests import ManifestKey, ModelFiles
from jev_gguf.models.packages import CALIBRATION_FILE

log = logging.getLogger(__name__)
# The config of sentence-transformers' LogitScore module, which lists the tokens whose logits give a reranker's score.
_LOGIT_SCORE_CONFIG_PATH = "1_LogitScore/config.json"


def read_model_header(path: Path) -> Header:
    """Read the GGUF header of `path`. Raise ModelError unless it is a language model that jev-gguf can serve."""
    header = read_header(path)
    if header.architecture == "clip":
        raise ModelError(f"{path} is a projector; specify the model's GGUF file, and pass this file with --mmproj")
    if header.fields.get("general.type") == "adapter":
        raise ModelError(
            f"{path} is only an adapter; merge it into its base model with llama-export-lora, and specify the result"
        )
    if features := _detect_ollama_features(header):
        raise ModelError(
            f"{path} has an Ollama-specific layout ({', '.join(features)}), which llama.cpp does not read; "
            "specify this model's checkpoint or GGUF repository on Hugging Face"
        )
    reject_encoder_gguf(header)
    if not header.tensors or not header.get("block_count"):
        raise ModelError(f"{path} contains no language model; specify a model's GGUF file")
    return header


def _detect_ollama_features(header: Header) -> list[str]:
    rope_sections = header.get("rope.dimension_sections")
    has_three_sections = isinstance(rope_sections, list) and len(rope_sections) == 3  # llama.cpp expects four
    features = {
        "three RoPE sections in rope.dimension_sections": (
            header.architecture.startswith("qwen35") and has_three_sections
        ),
        "vision tensors in the model's file": any(name.startswith(("v.", "mm.")) for name in header.tensors),
        "the architecture gptoss": header.architecture == "gptoss",
    }
    return [feature for feature, is_present in features.items() if is_present]


def describe_projector_mismatch(model: Header, projector: Header) -> str | None:
    """Return an error message if the headers show that `projector` does not belong to `model`, else None."""
    if projector.architecture != "clip":
        return f"{projector.path} is not a projector; pass a GGUF file with mmproj in its name, or --mmproj none"
    projection_dim, embedding_length = projector.fields.get("clip.vision.projection_dim"), model.get("embedding_length")
    # Older LLaVA-style projectors store the vision encoder's hidden size in this field; mtmd validates those at load.
    llava_projector_types = (None, "mlp", "mlp_norm", "ldp", "ldpv2", "resampler")
    if (
        projection_dim
        and projection_dim != embedding_length
        and projector.fields.get("clip.projector_type") not in llava_projector_types
    ):
        return (
            f"{projector.path} is the projector of another model: it has projection_dim={projection_dim}, but "
            f"{model.path.name} has embedding_length={embedding_length}; "
            "pass the matching projector with --mmproj, or --mmproj none"
        )
    return None


def resolve_file(path: Path, *, with_projector: bool = True) -> ModelFiles:
    header = read_model_header(path)
    # Use general.name only from jev-gguf's conversions. In other files, it is often the name of a training directory.
    metadata_name = header.fields.get("general.name") if "jev.version" in header.fields else None
    calibration = path.with_name(CALIBRATION_FILE)
    return ModelFiles(
        name=str(metadata_name or filenames.parse_model_name(path.name) or path.parent.name),
        model=header.path,
        mmproj=_find_sibling_projector(header) if with_projector else None,
        calibration=calibration if calibration.is_file() else None,
    )


def _find_sibling_projector(model: Header) -> Path | None:
    for name in filenames.rank_projectors(model.path.name, list_file_names(model.path.parent)):
        path = model.path.with_name(name)
        error_message = describe_projector_mismatch(model, read_header(path))
        if error_message is None:
            return path
        if filenames.has_same_model_name(name, model.path.name):
            raise ModelError(error_message)
        log.warning("Ignoring a projector: %s.", error_message)
    return None


def list_file_names(directory: Path) -> list[str]:
    return sorted(path.name for path in directory.iterdir() if path.is_file())


def resolve_directory(
    directory: Path, quant: str | None, *, with_projector: bool = True, has_format_override: bool = False
) -> ModelFiles:
    names = list_file_names(directory)
    if needs_conversion(names, quant):
        files = ensure_conversion(
            directory.resolve(), quant, with_projector=with_projector, has_format_override=has_format_override
        )
        manifests.save_manifest(ManifestKey(str(directory.resolve()), quant=normalize_quant(quant)), files)
        return files
    if not filenames.filter_models(names):
        raise ModelError(
            f"{directory} contains neither a GGUF model nor a checkpoint's config.json; specify a model directory"
        )
    return resolve_file(directory / filenames.choose_model(names, quant, str(directory)), with_projector=with_projector)


def needs_conversion(names: list[str], quant: str | None) -> bool:
    """Whether a directory with the files `names` needs conversion. A GGUF file that matches `quant` is preferred."""
    models = filenames.filter_models(names)
    if not models:
        return "config.json" in names or bool(find_adapter_files(names))
    return quant is not None and not filenames.match_models(models, quant) and is_checkpoint(names)


def is_checkpoint_file(name: str) -> bool:
    suffixes = (".json", ".safetensors", ".jinja", ".txt", ".model")
    is_visible_at_root = not name.startswith(".") and "/" not in name
    return name == _LOGIT_SCORE_CONFIG_PATH or (is_visible_at_root and name.endswith(suffixes))


def is_checkpoint(names: list[str]) -> bool:
    return "config.json" in names and any(name.endswith(".safetensors") for name in names)


def normalize_quant(quant: str | None) -> str:
    return (quant or filenames.DEFAULT_QUANT).upper()


def ensure_conversion(
    directory: Path,
    quant: str | None,
    model_name: str | None = None,
    *,
    with_projector: bool = True,
    has_format_override: bool = False,
) -> ModelFiles:
    """Return the cached conversion of the checkpoint in `directory`, converting it first if that is missing or stale.

    Even with `with_projector=False`, the projector is written if the checkpoint has an image processor config, so that
    a later call with `with_projector=True` can reuse the conversion. The output is committed by an atomic rename.
    """
    quant, name = normalize_quant(quant), model_name or directory.name
    # Reject a LoRA adapter before the cache lookup, since a cached conversion may contain only the base weights.
    reject_adapter(list_file_names(directory), directory)
    names = list_file_names(directory)
    if (directory / _LOGIT_SCORE_CONFIG_PATH).is_file():
        names.append(_LOGIT_SCORE_CONFIG_PATH)
    file_stats = [(file, (directory / file).stat()) for file in names if is_checkpoint_file(file)]
    cache_key = [
        cache.CONVERTER_VERSION,
        *((file, file_stat.st_size, file_stat.st_mtime_ns) for file, file_stat in file_stats),
        *SidecarFiles(directory).list_names(),  # invalidates a conversion made before sidecar files were supported
    ]
    directory_prefix = f"{cache.make_slug(name)}-{cache.make_slug(quant)}-{cache.compute_digest(str(directory))}"
    # The output goes to `text_only_directory` only if the projector is skipped for lack of an image processor config.
    default_directory = cache.get_root() / "converted" / f"{directory_prefix}-{cache.compute_digest(cache_key)}"
    text_only_directory = default_directory.with_name(f"{default_directory.name}-text")
    candidate_directories = [default_directory] if with_projector else [default_directory, text_only_directory]
    if files := _find_conversion(candidate_directories):
        return files

    from jev_gguf.conversion import MissingImageProcessorError, check_checkpoint, convert_checkpoint, parse_quant_name

    parse_quant_name(quant)
    check_checkpoint(directory, name, has_format_override=has_format_override)
    with cache.acquire_usage_lock(str(directory)), cache.acquire_lock(directory_prefix, f"converting {name}"):
        if files := _find_conversion(candidate_directories):
            return files
        # Delete partial output of killed processes, and any conversion that `_find_conversion` reported as damaged.
        partial_directories = list(default_directory.parent.glob(f".{directory_prefix}-*"))
        damaged_directories = list(filter(Path.exists, candidate_directories))
        for invalid_directory in partial_directories + damaged_directories:
            shutil.rmtree(invalid_directory)
        log.info("Converting %s to %s. This happens once.", name, quant)
        output_directory = default_directory
        staging_directory = default_directory.with_name(f".{default_directory.name}")
        try:
            try:
                convert_checkpoint(directory, staging_directory, quant, name=model_name)
            except MissingImageProcessorError:
                if with_projector:
                    raise
                output_directory = text_only_directory
                convert_checkpoint(directory, staging_directory, quant, name=model_name, projector=False)
            staging_directory.rename(output_directory)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
        # Delete older conversions last, so that the previous model survives a failed update.
        for stale_directory in set(output_directory.parent.glob(f"{directory_prefix}-*")) - {output_directory}:
            shutil.rmtree(stale_directory)
    return resolve_directory(output_directory, None)


def list_partial_conversion_files(checkpoint: Path) -> list[Path]:
    """Return the partial output of killed conversions of `checkpoint`."""
    return list(cache.get_root().glob(f"converted/.*-{cache.compute_digest(str(checkpoint))}-*/**/*"))


def _find_conversion(directories: list[Path]) -> ModelFiles | None:
    try:
        return next((resolve_directory(directory, None) for directory in directories if directory.is_dir()), None)
    except ModelError as error:
        log.warning("A cached conversion is damaged and will be replaced: %s", error)
        return None


def estimate_conversion_bytes(checkpoint_bytes: int, quant: str) -> int:
    """Estimate peak disk use, assuming 16-bit weights. Quants below Q8_0 need a temporary 16-bit file."""
    return int(checkpoint_bytes * {"F32": 2.0, "F16": 1.0, "BF16": 1.0, "Q8_0": 0.6}.get(quant, 1.45))
