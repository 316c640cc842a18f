"""`jev-gguf models rm` frees the bytes that it reports, and retains files that are shared or belong to the user."""

import json
import shutil

import huggingface_hub
import pytest
from click.testing import CliRunner

from jev_gguf import ModelError
from jev_gguf.cli.models import command
from jev_gguf.conversion import convert_checkpoint
from jev_gguf.models import catalog, fetch_checkpoint, manifests, resolve_model
from jev_gguf.models.removal import remove_models
from jev_gguf.settings import Settings
from tests.models.helpers import CHUNK_BYTES, MODEL, PROJECTOR, REPO, start_pull, wait_for_first_chunk

CHECKPOINT = "OmniJev/OneJev1.6-9B"


def run_rm(*arguments):
    return CliRunner().invoke(command, ["rm", *map(str, arguments)], catch_exceptions=False).output


def get_file_sizes(directory):
    """Map each file to its size in bytes, and each symlink to 0."""
    paths = (path for path in directory.rglob("*") if not path.is_dir() and path.suffix != ".lock")
    return {path: 0 if path.is_symlink() else path.stat().st_size for path in paths}


def is_cache_empty(home):
    directories = [*home.glob("converted/*"), *home.glob("downloads/*/*")]
    return set(get_file_sizes(home)) == {home / "VERSION"} and not directories


@pytest.fixture
def two_quants(hub, published_files):
    hub.publish(REPO, published_files | {"OneJev1.6-0.8B.Q4_K_M.gguf": published_files[MODEL] + bytes(32)})
    return [resolve_model(f"{REPO}:{quant}", Settings()) for quant in ("Q8_0", "Q4_K_M")]


@pytest.mark.parametrize("modelscope", [False, True])
@pytest.mark.parametrize("name", [REPO, CHECKPOINT])
def test_removal_frees_reported_bytes(hub, published_files, checkpoint_files, home, name, modelscope):
    hub.publish(
        name, published_files if name == REPO else checkpoint_files, revision="master" if modelscope else "main"
    )
    settings = Settings(modelscope=modelscope)
    resolve_model(name, settings)
    sizes_before = get_file_sizes(home.parent)
    dry_run_result = remove_models([name], settings, hf_cache=True, dry_run=True)
    assert get_file_sizes(home.parent) == sizes_before
    assert remove_models([name.upper()], settings, hf_cache=True) == dry_run_result
    sizes_after = get_file_sizes(home.parent)
    deleted_bytes = sum(
        size for path, size in sizes_before.items() if path not in sizes_after and path.parent.name != "names"
    )
    assert (dry_run_result.freed_bytes, dry_run_result.remaining_hf_bytes) == (deleted_bytes, 0)
    assert is_cache_empty(home)
    assert sum(sizes_after.values()) < 1000
    assert resolve_model(name, settings).model.exists()


def test_removal_preserves_hf_cache_by_default(hub, published_files, home, tmp_path):
    hub.publish(REPO, published_files)
    resolve_model(REPO, Settings())
    hf_file_sizes = get_file_sizes(tmp_path / "hf")
    size_mb = (len(published_files[MODEL]) + len(published_files[PROJECTOR])) / 1e6
    assert "Add --hf-cache" in run_rm(REPO, "--dry-run")
    output = run_rm(REPO)
    assert f"Removed {REPO} (Q8_0), which freed 0.0 MB.\n{size_mb:.1f} MB stays" in output
    assert f"`hf cache rm model/{REPO}`" in output
    assert is_cache_empty(home)
    assert get_file_sizes(tmp_path / "hf") == hf_file_sizes


def test_removal_preserves_other_programs_hf_cache_files(hub, published_files):
    hub.publish(REPO, published_files)
    hub.publish(REPO, {PROJECTOR: published_files[PROJECTOR]}, revision="other")
    resolve_model(REPO, Settings())
    requested_files = [("OneJev1.6-0.8B.Q2_K.gguf", "main"), (PROJECTOR, "other")]
    external_paths = [
        huggingface_hub.hf_hub_download(REPO, name, revision=revision, endpoint=hub.url)
        for name, revision in requested_files
    ]
    assert remove_models([REPO], Settings(), hf_cache=True).remaining_hf_bytes == len(published_files[PROJECTOR])
    (repository,) = huggingface_hub.scan_cache_dir(huggingface_hub.constants.HF_HUB_CACHE).repos
    assert {str(file.file_path) for revision in repository.revisions for file in revision.files} == set(external_paths)


def test_removal_of_one_quant_retains_shared_projector(hub, two_quants, home):
    first, second = two_quants
    blob = first.model.resolve()
    assert f"shared with {REPO} (Q4_K_M)" in run_rm(f"{REPO}:q8_0", "--hf-cache")
    assert not first.model.is_symlink() and not blob.exists()
    hub.shut_down()
    assert resolve_model(REPO, Settings(quant="Q4_K_M")) == second
    run_rm(REPO, "--quant", "Q4_K_M")
    assert is_cache_empty(home)


def test_removal_retains_files_linked_by_other_revision(hub, published_files):
    pinned_settings = Settings(revision=hub.publish(REPO, published_files))
    files = resolve_model(REPO, pinned_settings)
    resolve_model(REPO, Settings())
    assert remove_models([REPO], Settings(), hf_cache=True).freed_bytes < 10_000
    # There is one manifest with an explicit quant, and one without.
    assert [cached_files for _, cached_files in manifests.list_cached_models()] == [files, files]


def test_removal_retains_conversion_until_last_alias_is_removed(hub, checkpoint_files, home):
    hub.publish(CHECKPOINT, checkpoint_files)
    files = resolve_model("OneJev1.6:9b", Settings())
    combined_removal = remove_models([CHECKPOINT, "onejev1.6:9B"], Settings(), dry_run=True)
    assert combined_removal.freed_bytes > files.model.stat().st_size
    first = remove_models([CHECKPOINT], Settings(), hf_cache=True)
    assert (first.freed_bytes, first.shared_with) == (0, ["OneJev1.6:9b (Q8_0)"])
    assert [key.source for key, _ in manifests.list_cached_models()] == ["OneJev1.6:9b"] * 2
    assert remove_models(["OneJev1.6:9b"], Settings()).freed_bytes == combined_removal.freed_bytes
    assert is_cache_empty(home)


def test_removal_of_fallback_model_deletes_fallback_manifest(hub, checkpoint_files, home):
    hub.publish(catalog.FALLBACK_MODEL, checkpoint_files)
    resolve_model(None, Settings())
    assert remove_models([catalog.FALLBACK_MODEL], Settings()).shared_with == []
    assert is_cache_empty(home)


def test_removal_preserves_user_files(hub, published_files, checkpoint, model_file, home, tmp_path):
    hub.publish(REPO, published_files)
    directory = shutil.copytree(checkpoint, tmp_path / "user")
    user_files = [resolve_model(name, Settings()).model.with_name("calibration.json") for name in (REPO, directory)]
    user_files.append(user_files[0].with_name("user.gguf"))
    for path in user_files:
        path.write_text("{}")
    assert resolve_model(directory, Settings()).calibration == user_files[1]
    with pytest.raises(ModelError, match="is a file, not a cached model name"):
        run_rm(model_file)
    sizes_before = get_file_sizes(directory)
    run_rm(REPO, directory, "--hf-cache")
    assert get_file_sizes(directory) == sizes_before
    assert set(get_file_sizes(home)) == {*user_files, home / "VERSION"}


def test_removal_ignores_manifest_paths_outside_cache(two_quants, home, tmp_path):
    (tmp_path / "user.gguf").write_text("user")
    for path in home.glob("names/*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"paths": ["../user.gguf", None, None]}))
    run_rm(REPO)
    assert (tmp_path / "user.gguf").exists()


def test_removal_deletes_conversion_of_deleted_checkpoint(checkpoint, home, tmp_path):
    directory = shutil.copytree(checkpoint, tmp_path / "user")
    resolve_model(directory, Settings())
    shutil.rmtree(directory)
    run_rm(directory)
    assert is_cache_empty(home)


def test_removal_deletes_files_without_complete_manifest(hub, two_quants, checkpoint_files, home, tmp_path):
    hub.publish(CHECKPOINT, checkpoint_files)
    fetch_checkpoint(CHECKPOINT, Settings())
    shutil.rmtree(tmp_path / "hf")
    run_rm(REPO, CHECKPOINT, "--hf-cache")
    assert is_cache_empty(home)


@pytest.mark.parametrize("name", ["someone/else", f"{REPO}:Q2_K", "OneJev1.6:0.8b", "."])
def test_removal_rejects_unknown_name_before_deleting(two_quants, home, name):
    sizes_before = get_file_sizes(home)
    with pytest.raises(ModelError, match="is not in the cache"):
        run_rm(f"{REPO}:Q8_0", name)
    assert get_file_sizes(home) == sizes_before


def test_removal_rejects_running_download_and_deletes_killed_one(hub, published_files, checkpoint, home):
    hub.publish(REPO, published_files, revision="master")
    resolve_model(checkpoint, Settings())
    hub.pause_offset = CHUNK_BYTES + 2**20
    with start_pull(REPO, "--modelscope") as process:
        try:
            wait_for_first_chunk(home, process)
            for name in (REPO, "OneJev1.6:0.8b"):
                with pytest.raises(ModelError, match=f"another process is downloading or converting {REPO}"):
                    run_rm(name, "--modelscope")
            assert "Removed" in run_rm(checkpoint)
        finally:
            process.kill()
    assert remove_models([REPO], Settings(modelscope=True)).freed_bytes >= CHUNK_BYTES
    assert is_cache_empty(home)


@pytest.mark.parametrize("on_hub", [False, True])
def test_removal_rejects_running_conversion_and_deletes_killed_one(
    hub, checkpoint, checkpoint_files, home, tmp_path, monkeypatch, on_hub
):
    hub.publish(CHECKPOINT, checkpoint_files)
    name = CHECKPOINT if on_hub else checkpoint

    def convert_during_removal(source, output_directory, *arguments, **options):
        with pytest.raises(ModelError, match="another process is downloading or converting"):
            run_rm(name)
        convert_checkpoint(source, output_directory, *arguments, **options)
        shutil.copytree(output_directory, tmp_path / "killed" / output_directory.name)

    monkeypatch.setattr("jev_gguf.conversion.convert_checkpoint", convert_during_removal)
    assert resolve_model(name, Settings()).model.exists()
    shutil.copytree(tmp_path / "killed", home / "converted", dirs_exist_ok=True)
    run_rm(name)
    assert is_cache_empty(home)
