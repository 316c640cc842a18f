"""Select GGUF files by file name, in a directory or a repository."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from jev_gguf.errors import ModelError
from jev_gguf.gguf_header import SPLIT_SUFFIX, list_shard_names

DEFAULT_QUANT = "Q8_0"
_QUANT = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[a-z0-9]{1,3})+|B?FP?(?:16|32)|[MN][XV]FP4(?:_MOE)?)(?![a-z0-9])", re.I
)
_PROJECTOR_QUANTS = ("F16", "BF16", "Q8_0", "F32")  # in order of preference


def is_projector(name: str) -> bool:
    return "mmproj" in PurePosixPath(name).name.lower()


def parse_quant(name: str) -> str:
    """Return the quant in a file or subdirectory name, in upper case, or an empty string if there is none."""
    matches = _QUANT.findall(name)
    return re.sub(r"^(B?F)P", r"\1", matches[-1].upper()) if matches else ""


def parse_model_name(name: str) -> str:
    """Return the file name without its quant, shard number, `mmproj` and extension."""
    stem = re.sub(r"(?i)\.gguf$|mmproj", "", SPLIT_SUFFIX.sub("", PurePosixPath(name).name))
    return re.sub(r"([-._ ])[-._ ]+", r"\1", _QUANT.sub("", stem)).strip("-._ ")


def filter_models(names: Iterable[str]) -> list[str]:
    """Return the model GGUFs in `names`, without projector, MTP or imatrix files. Only a first shard is listed."""
    return sorted(
        {
            list_shard_names(name)[0]
            for name in _filter_visible_ggufs(names)
            if not is_projector(name) and not re.search(r"(?i)(^|/)mtp-|imatrix\.gguf$|(^|/)imatrix[^/]*$", name)
        }
    )


def choose_model(names: Iterable[str], quant: str | None, source_name: str) -> str:
    """Return the one model file that matches `quant`. If `quant` is None: the only file, else Q8_0, else Q4_K_M."""
    models = filter_models(names)
    if quant is None and len(models) == 1:
        return models[0]
    for selector in [quant] if quant else [DEFAULT_QUANT, "Q4_K_M"]:
        matches = match_models(models, selector)
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise ModelError(
                f"{source_name} has several {selector} models; specify one of these files: {', '.join(matches)}"
            )
    available_quants = ", ".join(dict.fromkeys(parse_quant(name) or name for name in models))
    raise ModelError(
        f"{source_name} has no {quant or DEFAULT_QUANT} model; choose one with --quant: {available_quants}"
    )


def match_models(models: list[str], selector: str) -> list[str]:
    """Return the `models` whose quant or full name equals `selector`, or else those with the quant `UD-{selector}`."""
    selector = selector.upper()
    exact_matches = [name for name in models if selector in (parse_quant(name), name.upper())]
    return exact_matches or [name for name in models if parse_quant(name) == f"UD-{selector}"]


def rank_projectors(model: str, names: Iterable[str]) -> list[str]:
    """Return the projectors in `names` that may belong to `model`, judged by file name, with the best quant first."""
    names = list(names)
    projectors = [name for name in _filter_visible_ggufs(names) if is_projector(name)]
    candidates = [name for name in projectors if has_same_model_name(name, model)]
    if not candidates:
        is_only_model = all(has_same_model_name(model_file, model) for model_file in filter_models(names))
        candidates = [name for name in projectors if is_only_model or parse_model_name(name).lower() in ("", "model")]
    order = ("F32", *_PROJECTOR_QUANTS) if parse_quant(model) == "F32" else _PROJECTOR_QUANTS
    ranks = {quant: order.index(quant) for quant in order}
    return sorted(candidates, key=lambda name: (ranks.get(parse_quant(name), len(order)), name))


def has_same_model_name(first: str, second: str) -> bool:
    first, second = (re.sub(r"[-._ ]|\bi1$", "", parse_model_name(name).lower()) for name in (first, second))
    return first == second


def _filter_visible_ggufs(names: Iterable[str]) -> list[str]:
    # Hidden files are incomplete writes, or the "._" AppleDouble files that macOS creates on shared disks.
    return [name for name in names if name.lower().endswith(".gguf") and not PurePosixPath(name).name.startswith(".")]
