"""Resolve a local path, a hub repository or a catalog name to model files. A cache miss downloads or converts them."""

import glob
import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from jev_gguf.common.adapters import find_adapter_files, reject_adapter
from jev_gguf.errors import ModelError
from jev_gguf.formats import sidecar_files
from jev_gguf.gguf_header import list_shard_names, read_header
from jev_gguf.models import cache, catalog, filenames, local, manifests, packages, sidecars
from jev_gguf.models.manifests import ManifestKey, ModelFiles
from jev_gguf.models.names import HubName, HubRejectedError, HubUnreachableError, LocalName

if TYPE_CHECKING:
    from jev_gguf.models.hubs.download import Repository

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Resolver:
    exit_stack: ExitStack  # holds the usage locks of opened repositories, until the caller closes it
    quant: str | None = None
    revision: str | None = None
    modelscope: bool = False
    with_projector: bool = True
    has_format_override: bool = False  # --format is set, so the checkpoint's prompt format need not be recognized
    refresh: bool = False  # query the hub even if the name is cached

    def resolve_files(self, name: LocalName | HubName | catalog.Variant) -> ModelFiles:
        if isinstance(name, catalog.Variant):
            return self._load_or_fetch(name.name, lambda: self._resolve_variant(name))
        if isinstance(name, LocalName):
            return self._resolve_local(name)
        if name.tag and name.is_file_selector:
            return self._override_quant(name.tag).resolve_files(HubName(name.repo))
        source = f"{name.repo}:{name.tag.lower()}" if name.tag else name.repo
        return self._load_or_fetch(source, lambda: self._resolve_hub(name))

    def resolve_default(self) -> ModelFiles:
        """Resolve the default model, or else warn and use the fallback model.

        If the hub rejects the default model, later calls use the fallback model until `refresh=True` (`jev-gguf pull`).
        """
        fallback_resolver = replace(self, revision=None)
        fallback_key = fallback_resolver._make_key(manifests.FALLBACK_SOURCE)
        has_default = self._load_cached(catalog.DEFAULT_VARIANT.name) is not None
        cached_fallback = None if self.refresh or has_default else manifests.load_files(fallback_key)
        reason, is_outage = "the hub did not provide it at a previous start", False
        if not cached_fallback:
            try:
                return self.resolve_files(catalog.DEFAULT_VARIANT)
            except (HubRejectedError, HubUnreachableError) as error:
                if self.revision or has_default:
                    raise
                reason, is_outage = str(error), isinstance(error, HubUnreachableError)
        retry_trigger = "The next start" if is_outage else "`jev-gguf pull`"
        log.warning(
            "THE DEFAULT MODEL, %s, IS NOT AVAILABLE: %s.\nUsing the fallback model, %s, which is far less accurate. "
            "%s tries the default again.",
            *(catalog.DEFAULT_VARIANT.name, reason, catalog.FALLBACK_MODEL, retry_trigger),
        )
        if cached_fallback:
            return cached_fallback
        files = fallback_resolver.resolve_files(HubName(catalog.FALLBACK_MODEL))
        if not is_outage:
            manifests.save_manifest(fallback_key, files)
        return files

    def resolve_checkpoint(self, name: LocalName | HubName | catalog.Variant) -> tuple[Path, str]:
        """Return the checkpoint directory and its repository name, which is empty for a local directory."""
        if isinstance(name, catalog.Variant):
            name = HubName(name.checkpoint_repo)
        if isinstance(name, LocalName):
            if not name.path.is_dir():
                raise ModelError(f"{name.path} is a file; specify the checkpoint directory, which contains config.json")
            if not packages.is_package(local.list_file_names(name.path)):
                _reject_tag(name.path, name.tag)
                return name.path, ""
            package = packages.read_package(name.path, name.tag, str(name.path))
        else:
            repository = self._open_repository(name.repo)
            if not packages.is_package(list(repository.files)):
                _reject_tag(name.repo, name.tag)
                return self._fetch_checkpoint(repository), name.repo
            package = self._fetch_package(repository, name)
        if package.calibration:
            log.warning("%s is not part of the checkpoint; pass it to `serve --calibration`.", package.calibration)
        pinned_resolver = replace(self, revision=package.revision)
        return self._fetch_checkpoint(pinned_resolver._open_repository(package.repo), package), package.repo

    def export(self, name: LocalName | HubName | catalog.Variant, output_directory: Path) -> tuple[Path, Path | None]:
        """Convert the checkpoint `name` into `output_directory`, with the quant and model name that `serve` uses."""
        from jev_gguf.conversion import check_checkpoint, convert_checkpoint, parse_quant_name

        if not isinstance(name, catalog.Variant) and name.tag and filenames.parse_quant(name.tag):
            return self._override_quant(name.tag).export(replace(name, tag=None), output_directory)
        if self.quant:
            parse_quant_name(self.quant)  # before the download, which may be tens of gigabytes
        directory, repo = self.resolve_checkpoint(name)
        quant, model_name = self.quant or catalog.get_default_quant(repo), repo.partition("/")[2] or None
        check_checkpoint(directory, model_name, has_format_override=self.has_format_override)
        return convert_checkpoint(directory, output_directory, quant, name=model_name, projector=self.with_projector)

    def _make_key(self, source: str) -> ManifestKey:
        return ManifestKey(source, self.quant and self.quant.upper(), self.revision, self.modelscope)

    def _load_cached(self, source: str) -> ModelFiles | None:
        key = self._make_key(source)
        manifest = manifests.load_manifest(key)
        if not manifest and not self.with_projector:
            manifest = manifests.load_manifest(replace(key, projector=False))
        # A manifest with a `converter_version` needs no check for a missing adapter or sidecar file.
        if not manifest or (not manifest.converter_version and _is_cache_entry_incomplete(source, manifest.files)):
            return None
        return manifest.files

    def _load_or_fetch(self, source: str, fetch: Callable[[], ModelFiles]) -> ModelFiles:
        """Return the cached files of `source`. On a cache miss, call `fetch` and save a manifest of its result."""
        files = None if self.refresh else self._load_cached(source)
        if files:
            return files
        files = fetch()
        key = replace(self._make_key(source), projector=self.with_projector or bool(files.mmproj))
        previous = manifests.load_files(key)
        manifests.save_manifest(key, files)
        quant = filenames.parse_quant(files.model.name)
        if quant and not key.quant:  # so that an explicit request for this quant is also a cache hit
            manifests.save_manifest(replace(key, quant=quant), files)
        if previous:
            manifests.delete_unreferenced_files(previous)
        return files

    def _override_quant(self, tag: str) -> Resolver:
        if self.quant and self.quant.upper() != tag.upper():
            raise ModelError(f"the model name specifies {tag}, but --quant is {self.quant}; specify only one")
        return replace(self, quant=tag)

    def _open_repository(self, repo: str, outage_error: HubUnreachableError | None = None) -> Repository:
        from jev_gguf.models.hubs.download import Repository

        self.exit_stack.enter_context(cache.acquire_usage_lock(repo))
        return Repository(catalog.get_hub_repo(repo, self.modelscope), self.revision, self.modelscope, outage_error)

    def _resolve_local(self, name: LocalName) -> ModelFiles:
        if not name.path.is_dir():
            if self.quant and self.quant.upper() != filenames.parse_quant(name.path.name):
                log.warning("--quant %s is ignored: %s is served unchanged.", self.quant, name.path)
            return local.resolve_file(name.path, with_projector=self.with_projector)
        names = local.list_file_names(name.path)
        if packages.is_package(names) and not filenames.filter_models(names):
            return self._resolve_package(packages.read_package(name.path, name.tag, str(name.path)))
        quant = self._override_quant(name.tag).quant if name.tag else self.quant
        return local.resolve_directory(
            name.path, quant, with_projector=self.with_projector, has_format_override=self.has_format_override
        )

    def _resolve_variant(self, variant: catalog.Variant) -> ModelFiles:
        quant = local.normalize_quant(self.quant)
        available_models: list[str] = []
        try:
            gguf_repository = self._open_repository(variant.gguf_repo)
            available_models = filenames.filter_models(gguf_repository.files)
            if filenames.match_models(available_models, quant):
                if variant.has_decision_config and sidecar_files.CONFIG_FILENAME not in gguf_repository.files:
                    with suppress(HubRejectedError):
                        checkpoint = self._open_repository(variant.checkpoint_repo, gguf_repository.outage_error)
                        sidecars.copy_from_checkpoint(checkpoint, gguf_repository)
                return replace(self._fetch_gguf(gguf_repository), name=variant.display_name)
            if gguf_repository.outage_error:
                raise gguf_repository.outage_error
        except HubRejectedError:
            pass
        except HubUnreachableError as outage_error:
            # Use the checkpoint only if it is cached: a hub outage must not trigger a checkpoint download.
            files = None if self.refresh else self._load_cached(variant.checkpoint_repo)
            if files:
                return files
            with suppress(HubUnreachableError):
                return self._convert(self._open_repository(variant.checkpoint_repo, outage_error))
            raise
        from jev_gguf.conversion import parse_quant_name

        try:
            parse_quant_name(quant)
        except ModelError as error:
            published_quants = ", ".join(map(filenames.parse_quant, available_models))
            hint = f", or a published one: {published_quants}" if available_models else ""
            raise ModelError(f"{error}{hint}") from error
        return self._load_or_fetch(
            variant.checkpoint_repo, lambda: self._convert(self._open_repository(variant.checkpoint_repo))
        )

    def _resolve_hub(self, name: HubName) -> ModelFiles:
        repository = self._open_repository(name.repo)
        names = list(repository.files)
        models = filenames.filter_models(names)
        if packages.is_package(names) and not models:
            return self._resolve_package(self._fetch_package(repository, name))
        resolver = self._override_quant(name.tag) if name.tag else self
        if local.needs_conversion(names, resolver.quant) or not models:
            return resolver._convert(repository)
        return resolver._fetch_gguf(repository)

    def _fetch_gguf(self, repository: Repository) -> ModelFiles:
        model = filenames.choose_model(repository.files, self.quant, repository.name)
        if missing_shards := [shard for shard in list_shard_names(model) if shard not in repository.files]:
            raise ModelError(f"{repository.name} lacks the shard {missing_shards[0]}; choose another quant")
        projector = filenames.rank_projectors(model, repository.files)[:1] if self.with_projector else []
        calibration = [packages.CALIBRATION_FILE] if packages.CALIBRATION_FILE in repository.files else []
        sidecar_names = sidecars.list_files_to_fetch(repository, model)
        directory = repository.fetch([*calibration, *sidecar_names, *list_shard_names(model), *projector])
        _invalidate_incomplete_conversions(repository.name)
        files = replace(
            local.resolve_file(directory / model, with_projector=False),
            mmproj=directory / projector[0] if projector else None,
            calibration=directory / calibration[0] if calibration else None,
            is_provisional=repository.is_provisional,
        )
        if filenames.parse_model_name(model).lower() in ("", "model"):
            return replace(files, name=repository.name.partition("/")[2].removesuffix("-GGUF"))
        return files

    def _fetch_package(self, repository: Repository, name: HubName) -> packages.Package:
        names = [file for file in repository.files if PurePosixPath(file).name in packages.PACKAGE_FILES]
        directory = repository.fetch(names)
        return packages.read_package(directory, name.tag, name.repo)

    def _resolve_package(self, package: packages.Package) -> ModelFiles:
        pinned_resolver = replace(self, revision=package.revision)
        files = pinned_resolver._load_or_fetch(
            package.repo, lambda: pinned_resolver._convert(pinned_resolver._open_repository(package.repo), package)
        )
        return replace(files, calibration=package.calibration)

    def _convert(self, repository: Repository, package: packages.Package | None = None) -> ModelFiles:
        from jev_gguf.conversion import parse_quant_name

        quant = parse_quant_name(self.quant or catalog.get_default_quant(repository.name))
        directory = self._fetch_checkpoint(repository, package, quant)
        model_name = repository.name.partition("/")[2]
        files = local.ensure_conversion(
            directory,
            quant,
            model_name,
            with_projector=self.with_projector,
            has_format_override=self.has_format_override,
        )
        return replace(files, is_provisional=repository.is_provisional)

    def _fetch_checkpoint(
        self, repository: Repository, package: packages.Package | None = None, quant: str | None = None
    ) -> Path:
        """Validate and download a checkpoint. With `quant`, also check the disk space for converting it."""
        file_names = package.files if package and package.files else repository.files
        reject_adapter(list(file_names), repository.name)
        names = [name for name in file_names if local.is_checkpoint_file(name)]
        if missing_names := [name for name in names if name not in repository.files]:
            raise ModelError(
                f"{repository.name} lacks {missing_names[0]}, which the package lists; check its model.json"
            )
        if not local.is_checkpoint(names):
            raise ModelError(
                f"{repository.name} has no checkpoint (config.json with .safetensors files); specify a repository "
                "that has one, or serve one that has GGUF files"
            )
        from jev_gguf.conversion import check_checkpoint

        config_names = [
            name for name in ("config.json", "readout.json", *sidecar_files.SIDECAR_FILENAMES) if name in names
        ]
        with repository.preview(config_names) as preview_directory:
            try:
                check_checkpoint(
                    preview_directory, repository.name.partition("/")[2], has_format_override=self.has_format_override
                )
            except ModelError as error:
                raise ModelError(str(error).replace(str(preview_directory), repository.name)) from error
        if quant:
            weight_bytes = sum(repository.files[name].size for name in names if name.endswith(".safetensors"))
            repository.require_space(names, local.estimate_conversion_bytes(weight_bytes, quant))
        directory = repository.fetch(names)
        _invalidate_incomplete_conversions(repository.name)
        if package:
            packages.verify_checksums(directory, package.checksums, "its package")
        return directory


def _invalidate_incomplete_conversions(repo: str) -> None:
    """Clear `converter_version` in the manifests of `repo` whose conversion lacks an adapter or a sidecar file.

    Call this after fetching `repo`, since its new file listing may contain such files.
    """
    for manifest in manifests.list_manifests():
        is_candidate = manifest.converter_version and manifest.key.source == repo and manifest.is_complete
        if is_candidate and _is_cache_entry_incomplete(repo, manifest.files):
            manifests.clear_converter_version(manifest)


def _is_cache_entry_incomplete(repo: str, files: ModelFiles) -> bool:
    """Whether `files` were cached without an adapter or a sidecar file of `repo`, either of which affects answers."""
    return _is_missing_adapter(repo, files) or sidecars.is_missing_sidecar_files(read_header(files.model), repo)


def _is_missing_adapter(repo: str, files: ModelFiles) -> bool:
    """Whether `files` were converted from a checkpoint that included a LoRA adapter.

    Release 0.1.0 ignored adapters, so its cached conversion contains the base weights instead of the fine-tuned ones.
    """
    adapter_paths = cache.get_root().glob(f"downloads/*/{glob.escape(repo.replace('/', '--'))}@*/adapter*")
    return manifests.is_conversion(files) and bool(find_adapter_files(path.name for path in adapter_paths))


def _reject_tag(source: Path | str, tag: str | None) -> None:
    if tag:
        raise ModelError(f"{source} has no variants; omit :{tag}")
