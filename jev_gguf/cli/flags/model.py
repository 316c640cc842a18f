"""Model flags that several commands share. A flag created by `make_env_option` can also be set as JEV_<FLAG>."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from jev_gguf.errors import RequestError
from jev_gguf.schema.debias import parse_debias
from jev_gguf.settings import CHOICES, FORMATS, Debias, Settings

DEFAULTS = Settings()
FILE = click.Path(dir_okay=False, path_type=Path)
POSITIVE_INT = click.IntRange(min=1)


def make_env_option[F: Callable[..., Any]](flag: str, *names: str, **attributes: Any) -> Callable[[F], F]:
    variable = "JEV_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *names, envvar=variable, **attributes)


def parse_size(text: str | int) -> int:
    """Parse `512M`, `8G` or `7.5GiB` as bytes. All units are powers of 1024, the convention for GPU memory."""
    if isinstance(text, int) or text == "0":
        return int(text)
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([KMGT])(?:I?B)?", text.strip().upper())
    if not match:
        raise click.BadParameter(f"{text!r} is not a size; write it with a unit, like 8G or 512M")
    return int(float(match[1]) * 1024 ** ("KMGT".index(match[2]) + 1))


def _parse_debias_flag(text: str | int) -> Debias:
    try:
        return parse_debias(text)
    except RequestError as error:
        raise click.BadParameter(f"{error.reason}, not {text!r}") from None


def parse_gpu_layers(text: str | int) -> int | None:
    """Parse --gpu-layers. None selects automatic placement, and `all` becomes a count that exceeds any model's."""
    if text in ("auto", "-1"):
        return None
    if text != "all" and not str(text).isdecimal():
        raise click.BadParameter(f"{text!r} is not a count of layers, 'all' or 'auto'")
    return 999 if text == "all" else int(text)


def validate_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise click.BadParameter(f"{name!r} is not a text encoding; name one such as cp1251 or shift_jis") from None
    return name


def combine_options[F: Callable[..., Any]](*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply_options(function: F) -> F:
        for option in reversed(options):
            function = option(function)
        return function

    return apply_options


source_options = combine_options(
    make_env_option("--quant", help="Quantization to fetch or convert to, such as Q8_0 or Q4_K_M."),
    make_env_option("--revision", help="Branch, tag or commit on the hub."),
    make_env_option("--modelscope", is_flag=True, help="Download from ModelScope instead of Hugging Face."),
)

placement_options = combine_options(
    # The aliases match llama-server, as do `--context 0` and `--gpu-layers -1` for automatic selection.
    make_env_option(
        "--context",
        "-c",
        "--ctx-size",
        type=click.IntRange(min=0),
        callback=lambda context, flag, tokens: tokens or None,
        help="Maximum prompt length, in tokens.  [default: fitted to memory, up to 32768]",
    ),
    make_env_option(
        "--gpu-layers",
        "-ngl",
        "--n-gpu-layers",
        type=parse_gpu_layers,
        metavar="N|all",
        help="Number of layers to offload to the GPU.  [default: fitted to memory]",
    ),
    make_env_option("--sequences", type=POSITIVE_INT, help="Parallel sequences per batch with --policy batched."),
    make_env_option(
        "--batch-size", type=click.IntRange(min=32), help="Tokens per forward pass.  [default: fitted to memory]"
    ),
    make_env_option(
        "--vram", "vram_bytes", type=parse_size, metavar="SIZE", help="GPU memory to plan for.  [default: free VRAM]"
    ),
    make_env_option(
        "--projector-device", type=click.Choice(CHOICES["projector_device"]), help="The vision encoder's device."
    ),
    make_env_option(
        "--kv-cache",
        type=click.Choice(CHOICES["kv_cache"], case_sensitive=False),
        help="The KV cache's type.  [default: f16, or q8_0 if that keeps the weights on the GPU]",
    ),
    make_env_option("--cpu-experts", is_flag=True, help="Keep the experts of a MoE model on the CPU."),
    make_env_option(
        "--head",
        type=click.Choice(CHOICES["head"]),
        help="Load the full LM head, or only its rows for the label tokens.",
    ),
    make_env_option(
        "--policy",
        type=click.Choice(CHOICES["policy"]),
        help="The scheduling policy.  [default: serial on a CPU, batched on a GPU]",
    ),
    make_env_option(
        "--max-image-tokens",
        type=POSITIVE_INT,
        default=DEFAULTS.max_image_tokens,
        show_default=True,
        help="Maximum tokens per image; larger images are scaled down.",
    ),
)

format_option = make_env_option(
    "--format", metavar="NAME|FILE", help=f"Prompt format: {', '.join(FORMATS)} or a file.  [default: detected]"
)

encoding_option = click.option(
    "--encoding", type=validate_encoding, metavar="NAME", help="The input's text encoding.  [default: detected]"
)

kernels_option = make_env_option(
    "--kernels",
    type=click.Choice(CHOICES["kernels"]),
    help="The highest instruction set for jev-gguf's CPU kernels, or off to use llama.cpp's.  [default: auto]",
)

# These flags' parameter names match the keyword arguments of `Decider`, which receives their values as `**flags`.
model_options = combine_options(
    source_options,
    make_env_option("--mmproj", metavar="FILE", help="Projector file, or 'none' for text only.  [default: detected]"),
    make_env_option("--name", help="The model's name in responses."),
    format_option,
    make_env_option(
        "--readout",
        type=click.Choice(CHOICES["readout"]),
        help="Score each option's name, or its letter in a list.  [default: selected by the readout check]",
    ),
    make_env_option(
        "--question-first",
        is_flag=True,
        help="Put the question before the state (letters readout; chat or plain format).",
    ),
    make_env_option("--calibration", metavar="FILE", help="A calibration.json, as `calibrate` writes it."),
    make_env_option(
        "--debias",
        type=_parse_debias_flag,
        default=1,
        metavar="N|full",
        help="Average over this many rotations of the option order.",
    ),
    make_env_option(
        "--debias-margin",
        type=click.FloatRange(0, 1, min_open=True),
        help="Stop `--debias full` early once the top option leads by this margin.",
    ),
    make_env_option("--threads", type=POSITIVE_INT, help="Number of CPU threads.  [default: the physical core count]"),
    kernels_option,
    placement_options,
    make_env_option(
        "--cache",
        "cache_bytes",
        type=parse_size,
        default=DEFAULTS.cache_bytes,
        metavar="SIZE",
        help="Host memory for cached prefixes and image embeddings; 0 disables it.  [default: 1G]",
    ),
    make_env_option("--media-root", metavar="DIR", help="Allow requests to reference files under this directory."),
    make_env_option(
        "--media-host", "media_hosts", multiple=True, metavar="HOST", help="Allow media URLs on this host."
    ),
)
