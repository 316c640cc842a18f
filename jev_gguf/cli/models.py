"""`jev-gguf models` and `jev-gguf models rm`."""

from typing import Any

import click

from jev_gguf.cli.flags.model import source_options
from jev_gguf.settings import Settings


@click.group("models", invoke_without_command=True)
@click.pass_context
def command(context: click.Context) -> None:
    """List the models in the cache, or remove one."""
    if context.invoked_subcommand:
        return
    from jev_gguf.cli.tables import format_table
    from jev_gguf.gguf_header import read_header
    from jev_gguf.models import cache, manifests

    rows = set()
    for manifest in manifests.list_manifests():
        key, files = manifest.key, manifest.files
        if key.source == manifests.FALLBACK_SOURCE or not manifest.is_complete:
            continue
        headers = [read_header(path) for path in (files.model, files.mmproj) if path]
        size_bytes = sum(tensor.nbytes for header in headers for tensor in header.tensors.values())
        path = files.model.relative_to(cache.get_root())
        vision = "yes" if files.mmproj else "no"
        rows.add((key.display_name, manifest.quant, f"{size_bytes / 1e9:.2f} GB", vision, str(path)))
    if rows:
        click.echo(format_table([("NAME", "QUANT", "SIZE", "VISION", "FILE"), *sorted(rows)]))
    else:
        click.echo("No models yet. `jev-gguf pull` fetches the default, and `jev-gguf pull OneJev1.6` lists the sizes.")
    click.echo(f"The cache is {cache.get_root()} ({cache.measure_size() / 1e9:.2f} GB, checkpoints included).")


@command.command("rm")
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@source_options
@click.option(
    "--hf-cache", is_flag=True, help="Also delete its files in Hugging Face's cache, which other programs may use."
)
@click.option("--dry-run", is_flag=True, help="Report the space that would be freed, and delete nothing.")
def remove_cached_models(models: tuple[str, ...], hf_cache: bool, dry_run: bool, **flags: Any) -> None:
    """Remove MODEL from the cache, and report the freed space.

    Removes every quantization unless one is specified. Keeps your own files, and files that another model uses.
    """
    from jev_gguf.models.removal import remove_models

    removal = remove_models(models, Settings(**flags), hf_cache=hf_cache, dry_run=dry_run)
    names, size = ", ".join(removal.names), _format_size(removal.freed_bytes)
    click.echo(f"Removing {names} would free {size}." if dry_run else f"Removed {names}, which freed {size}.")
    if removal.shared_with:
        click.echo(f"Some files were kept because they are shared with {', '.join(removal.shared_with)}.")
    if removal.remaining_hf_bytes:
        repositories = " ".join(f"model/{repo}" for repo in removal.remaining_hf_repositories)
        hint = f"`hf cache rm {repositories}` deletes all cached files of those repositories"
        if dry_run and not hf_cache:
            hint = "Add --hf-cache to delete that too"
        remaining_size = _format_size(removal.remaining_hf_bytes)
        click.echo(f"{remaining_size} stays in Hugging Face's cache, which other programs share. {hint}.")


def _format_size(size_bytes: int) -> str:
    return f"{size_bytes / 1e9:.2f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:.1f} MB"
