"""`jev-gguf fit`: estimates how each quantization of a model fits in GPU and host memory."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from jev_gguf.cli.flags.model import make_env_option, placement_options, source_options
from jev_gguf.llama.placement import GpuDevice
from jev_gguf.settings import Settings

if TYPE_CHECKING:
    from jev_gguf.gguf_header import Header


@click.command("fit")
@click.argument("model", required=False)
@source_options
@make_env_option("--mmproj", metavar="FILE", help="Projector file, or 'none' for text only.")
@placement_options
def command(model: str | None, **flags: Any) -> None:
    """Print the memory placement plan for each quantization of MODEL, without loading weights.

    With --vram, plan for a GPU with that much memory, on any machine. A OneJev name needs no download.
    """
    from jev_gguf.cli.tables import format_table
    from jev_gguf.llama import devices
    from jev_gguf.placement import planner
    from jev_gguf.placement.capacity import GIB, MARGIN_BYTES

    settings = Settings(**flags)
    headers_by_quant, projector = _load_headers(model, settings)
    if settings.vram_bytes:
        gpus = [GpuDevice("planned", "a GPU", settings.vram_bytes, settings.vram_bytes)]
    else:
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
        gpus = list(devices.iter_gpus())
    if gpus:
        gpu_summary = " and ".join(f"{gpu.description} with {gpu.free_bytes / GIB:.1f} GiB" for gpu in gpus)
        click.echo(f"Computed for {gpu_summary}, leaving {MARGIN_BYTES / GIB:.0f} GiB free.")
    else:
        click.echo("Computed for the CPU, as llama.cpp detects no GPU. --vram 8G plans for a GPU.")
        settings = replace(settings, gpu_layers=0)
    rows = [("QUANT", "FILE", "PLAN")]
    for quant, header in headers_by_quant.items():
        placement = planner.choose_placement(header, projector, settings, gpus)
        size_bytes = sum(tensor.nbytes for tensor in header.tensors.values())
        description = planner.describe_placement(placement, header, projector, settings)
        rows.append((quant, f"{size_bytes / 1e9:.2f} GB", description))
    click.echo(format_table(rows))


def _load_headers(model: str | None, settings: Settings) -> tuple[dict[str, Header], Header | None]:
    """Return the model's GGUF header for each quantization to display, and the projector's header."""
    from pathlib import Path

    from jev_gguf.errors import ModelError
    from jev_gguf.gguf_header import read_header
    from jev_gguf.models import catalog, filenames, names, resolve_model, synthetic_headers

    name = catalog.DEFAULT_VARIANT if model is None else names.parse_name(model)
    if isinstance(name, catalog.Variant):
        header = synthetic_headers.build_model_header(name)
        published_headers = {quant: synthetic_headers.requantize_header(header, quant) for quant in name.imatrix_quants}
        projector = synthetic_headers.build_projector_header(name) if settings.mmproj is None else None
        if settings.mmproj not in (None, "none"):
            projector = read_header(Path(str(settings.mmproj)))
    else:
        files = resolve_model(model, settings)
        header = read_header(files.model)
        published_headers = {filenames.parse_quant(files.model.name) or "current": header}
        projector = read_header(files.mmproj) if files.mmproj else None
    headers = {quant: synthetic_headers.requantize_header(header, quant) for quant in synthetic_headers.QUANTS}
    headers |= published_headers
    if settings.quant is None:
        return headers, projector
    if (quant := settings.quant.upper()) not in headers:
        raise ModelError(
            f"the size of --quant {settings.quant} cannot be estimated; choose one of {', '.join(headers)}"
        )
    return {quant: headers[quant]}, projector
