"""Resolution when the hub is overloaded, unreachable or updated, and reuse of files that are already on disk."""

import logging
import os
import time

import huggingface_hub
import pytest

from jev_gguf import ModelError
from jev_gguf.models import resolve_model
from jev_gguf.models.hubs.modelscope import ModelScope
from jev_gguf.settings import Settings
from tests.models.helpers import MODEL, PROJECTOR, REPO
from tests.models.hub import MockHub

RENAMED_MODEL = "OneJev-1.6-0.8B.Q8_0.gguf"
BOTH_HUBS = pytest.mark.parametrize(("modelscope", "branch"), [(False, "main"), (True, "master")])


@pytest.fixture
def no_backoff(monkeypatch):
    """huggingface_hub backs off for many seconds before it abandons a download."""
    monkeypatch.setattr(time, "sleep", lambda _: None)


def download_to_hf_cache(hub, repo, *names, **options):
    """Download into the Hugging Face cache, as another program would."""
    paths = [huggingface_hub.hf_hub_download(repo, name, endpoint=hub.url, **options) for name in names]
    hub.downloads.clear()
    return paths


@BOTH_HUBS
@pytest.mark.parametrize("statuses", [[503, 429, 502], [None, 503]])
def test_hub_client_retries_transient_statuses(hub, published_files, modelscope, branch, statuses, no_backoff):
    hub.publish(REPO, published_files, revision=branch)
    hub.queued_statuses = list(statuses)
    assert resolve_model(None, Settings(modelscope=modelscope)).name == "OneJev1.6-0.8B"
    assert hub.queued_statuses == []


def test_modelscope_resumes_dropped_connection(hub, published_files):
    hub.publish(REPO, published_files, revision="master")
    hub.pause_offset = 2**20
    hub.resume_event.set()
    assert resolve_model(REPO, Settings(modelscope=True)).model.read_bytes() == published_files[MODEL]
    assert (MODEL, 2**20) in hub.downloads


def test_default_model_is_retried_after_outage(hub, published_files, checkpoint_files, caplog):
    hub.publish(REPO, published_files)
    hub.publish("HuggingFaceTB/SmolVLM-256M-Instruct", checkpoint_files)
    hub.failing_repos.add(REPO)
    assert resolve_model(None, Settings()).name == "SmolVLM-256M-Instruct"
    assert "The next start tries the default again" in caplog.text
    hub.failing_repos.clear()
    assert resolve_model(None, Settings()).name == "OneJev1.6-0.8B"


@BOTH_HUBS
def test_refresh_retains_renamed_model_until_download_completes(hub, published_files, modelscope, branch, no_backoff):
    settings = Settings(modelscope=modelscope)
    hub.publish(REPO, published_files, revision=branch)
    previous_files = resolve_model(REPO, settings)
    hub.publish(
        REPO, {RENAMED_MODEL: published_files[MODEL] + b"\0", PROJECTOR: published_files[PROJECTOR]}, revision=branch
    )
    hub.disconnect_files.add(RENAMED_MODEL)
    with pytest.raises(ModelError, match="check the network"):
        resolve_model(REPO, settings, refresh=True)
    hub.failing_repos.add(REPO)
    assert resolve_model(REPO, settings) == resolve_model(REPO, settings, refresh=True) == previous_files
    assert previous_files.model.read_bytes() == published_files[MODEL]

    hub.disconnect_files.clear()
    hub.failing_repos.clear()
    current_files = resolve_model(REPO, settings, refresh=True)
    assert {path.name for path in current_files.model.parent.glob("*.gguf")} == {RENAMED_MODEL, PROJECTOR}


def test_refresh_retains_other_quant_removed_upstream(hub, published_files):
    hub.publish(REPO, published_files | {"OneJev1.6-0.8B.Q4_K_M.gguf": published_files[MODEL]})
    other_quant_files = resolve_model(REPO, Settings(quant="q4_k_m"))
    hub.publish(REPO, {name: published_files[name] for name in (MODEL, PROJECTOR)})
    resolve_model(REPO, Settings(), refresh=True)
    assert resolve_model(REPO, Settings(quant="q4_k_m")) == other_quant_files


def test_refresh_failure_preserves_previous_checkpoint(hub, checkpoint_files, no_backoff):
    hub.publish("someone/checkpoint", checkpoint_files)
    previous_files = resolve_model("someone/checkpoint:bf16", Settings())
    sharded = {
        name.replace("model.safetensors", "model-1.safetensors"): data for name, data in checkpoint_files.items()
    }
    config = checkpoint_files["config.json"].replace(b'"intermediate_size": 512', b'"intermediate_size": 640')
    index = b'{"weight_map": {"lm_head.weight": "model-1.safetensors"}}'
    sharded |= {"config.json": config, "model-1.safetensors": sharded["model-1.safetensors"][:-1] + b"\1"}
    hub.publish("someone/checkpoint", sharded | {"model.safetensors.index.json": index})
    hub.disconnect_files.add("model-1.safetensors")
    with pytest.raises(ModelError, match="check the network"):
        resolve_model("someone/checkpoint:bf16", Settings(), refresh=True)
    hub.failing_repos.add("someone/checkpoint")
    assert resolve_model("someone/checkpoint:f16", Settings()).model.exists()

    hub.disconnect_files.clear()
    hub.failing_repos.clear()
    with pytest.raises(ModelError, match=r"config\.json implies"):
        resolve_model("someone/checkpoint:bf16", Settings(), refresh=True)
    assert resolve_model("someone/checkpoint:bf16", Settings()) == previous_files


@pytest.mark.parametrize("layout", ["symlinks", "regular files", "renamed upstream"])
def test_download_reuses_file_from_older_commit(hub, published_files, layout):
    hub.publish(REPO, published_files)
    [path] = download_to_hf_cache(hub, REPO, MODEL)
    if layout == "regular files":
        os.replace(os.path.realpath(path), path)  # noqa: PTH105
    name = RENAMED_MODEL if layout == "renamed upstream" else MODEL
    hub.publish(REPO, {name: published_files[MODEL], "README.md": b"Updated."})
    assert resolve_model(REPO, Settings()).model.samefile(path)
    assert hub.downloads == []


def test_download_does_not_reuse_different_file_of_same_size(hub, published_files):
    hub.publish(REPO, published_files)
    [path] = download_to_hf_cache(hub, REPO, MODEL)
    os.replace(os.path.realpath(path), path)  # noqa: PTH105
    modified_model = published_files[MODEL][:-1] + bytes([published_files[MODEL][-1] ^ 1])
    hub.publish(REPO, {MODEL: modified_model})
    assert resolve_model(REPO, Settings()).model.read_bytes() == modified_model


@pytest.mark.parametrize("name", [None, REPO])
@pytest.mark.parametrize(
    "download_method", ["by branch", "by commit", "before the branch moved", "before a missing file"]
)
def test_offline_resolve_uses_hf_cache_until_hub_is_reachable(hub, published_files, monkeypatch, name, download_method):
    commit = hub.publish(REPO, published_files)
    [path] = download_to_hf_cache(hub, REPO, MODEL, revision=commit if download_method == "by commit" else "main")
    if download_method.startswith("before"):
        hub.publish(REPO, published_files | {"README.md": b"Updated."})
    if download_method == "before the branch moved":
        download_to_hf_cache(hub, REPO, "README.md")
    elif download_method == "before a missing file":  # which leaves the branch's ref with no snapshot
        with pytest.raises(huggingface_hub.errors.EntryNotFoundError):
            download_to_hf_cache(hub, REPO, "adapter_config.json")
    with monkeypatch.context() as offline:
        offline.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        files = resolve_model(name, Settings())
        assert (files.model.samefile(path), files.mmproj) == (True, None)
        with pytest.raises(ModelError, match="not in the cache"):
            resolve_model(name, Settings(revision="v2"))
    assert resolve_model(name, Settings()).mmproj.name == PROJECTOR
    assert hub.list_downloaded_names() == [PROJECTOR]


def test_offline_resolve_converts_cached_checkpoint_once(hub, checkpoint_files):
    hub.publish("OmniJev/OneJev1.6-4B", checkpoint_files)
    download_to_hf_cache(hub, "OmniJev/OneJev1.6-4B", *checkpoint_files)
    hub.shut_down()
    first, second = (resolve_model(name, Settings(quant="bf16")) for name in ("OneJev1.6:4b", "OmniJev/OneJev1.6-4B"))
    assert first == second
    assert first.mmproj.exists()


@pytest.mark.parametrize("is_downloaded_by_jev", [False, True])
def test_offline_resolve_does_not_substitute_other_branch_for_main(hub, published_files, is_downloaded_by_jev):
    hub.publish(REPO, published_files, revision="experiment")
    if is_downloaded_by_jev:
        resolve_model(REPO, Settings(revision="experiment"))
    else:
        download_to_hf_cache(hub, REPO, MODEL, revision="experiment")
    hub.shut_down()
    with pytest.raises(ModelError, match="check the network"):
        resolve_model(REPO, Settings())
    assert resolve_model(REPO, Settings(revision="experiment")).model.name == MODEL


@BOTH_HUBS
def test_download_reports_progress(hub, published_files, modelscope, branch, monkeypatch, caplog):
    monkeypatch.setattr("jev_gguf.common.progress._LOG_INTERVAL_S", 0)
    hub.publish(REPO, published_files, revision=branch)
    with caplog.at_level(logging.INFO, "jev_gguf"):
        resolve_model(REPO, Settings(modelscope=modelscope))
    assert f"Downloading {MODEL} (0.02 GB) from {REPO}: 100%" in caplog.text


@pytest.fixture
def sites(hub, monkeypatch):
    """ModelScope's Chinese site and its international one."""
    international = MockHub()
    monkeypatch.setattr(ModelScope, "sites", (hub.url, international.url))
    monkeypatch.delenv("MODELSCOPE_ENDPOINT")
    monkeypatch.delenv("MODELSCOPE_DOMAIN", raising=False)
    yield hub, international
    international.shut_down()


@pytest.mark.parametrize(
    ("first_site_state", "prefer_ai", "expected_site_index"),
    [("ok", "", 0), ("ok", "true", 1), ("not found", "", 1), ("unauthorized", "", 1), ("unreachable", "", 1)],
)
def test_modelscope_falls_back_to_second_site(
    sites, published_files, monkeypatch, first_site_state, prefer_ai, expected_site_index
):
    monkeypatch.setenv("MODELSCOPE_PREFER_AI_SITE", prefer_ai)
    for site in sites[1:] if first_site_state == "not found" else sites:
        site.publish(REPO, published_files, revision="master")
    if first_site_state == "unauthorized":
        sites[0].queued_statuses = [401]
    elif first_site_state == "unreachable":
        sites[0].shut_down()
    assert resolve_model(None, Settings(modelscope=True)).name == "OneJev1.6-0.8B"
    assert sites[expected_site_index].list_downloaded_names() == [MODEL, PROJECTOR]
    assert sites[1 - expected_site_index].list_downloaded_names() == []


def test_modelscope_reports_not_found_only_if_both_sites_do(sites):
    with pytest.raises(ModelError, match="was not found on"):
        resolve_model(REPO, Settings(modelscope=True))
    sites[1].failing_repos.add(REPO)
    with pytest.raises(ModelError, match="HTTP 503"):
        resolve_model(REPO, Settings(modelscope=True))


def test_modelscope_endpoint_overrides_default_sites(sites, published_files, monkeypatch):
    sites[1].publish(REPO, published_files, revision="master")
    monkeypatch.setenv("MODELSCOPE_ENDPOINT", sites[0].url)
    with pytest.raises(ModelError, match="was not found on"):
        resolve_model(REPO, Settings(modelscope=True))
    assert sites[1].requests == []
