import os
import time

import pytest

from convert.standin_reranker import write_reranker
from jev_gguf import ModelError
from jev_gguf.formats.reranker import HEAD_TENSOR
from jev_gguf.gguf_header import read_header
from jev_gguf.models import fetch_checkpoint, manifests, resolve_model
from jev_gguf.settings import Settings
from tests.helpers import run_cli
from tests.models.helpers import CHUNK_BYTES, MODEL, REPO, list_partial_files, start_pull, wait_for_first_chunk
from tests.models.hub import read_files


@pytest.mark.parametrize("variable", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_pull_accepts_very_large_hub_timeout(hub, published_files, variable):
    hub.publish(REPO, published_files)
    timeouts = {"HF_HUB_ETAG_TIMEOUT": 10, "HF_HUB_DOWNLOAD_TIMEOUT": 10, variable: 1_500_000_000}
    result = run_cli("pull", REPO, env=timeouts)
    assert result.returncode == 0, result.stderr
    assert MODEL in hub.list_downloaded_names()


@pytest.mark.parametrize("modelscope", [False, True])
def test_download_killed_midway_leaves_no_model_and_resumes_only_on_modelscope(hub, published_files, home, modelscope):
    hub.publish(REPO, published_files, revision="master" if modelscope else "main")
    hub.pause_offset = CHUNK_BYTES + 2**20
    with start_pull(REPO, *(["--modelscope"] if modelscope else [])) as process:
        wait_for_first_chunk(home, process)
        process.kill()
    assert not list(home.rglob("*.gguf"))
    assert manifests.list_cached_models() == []
    received_bytes = max(path.stat().st_size for path in list_partial_files(home))
    assert resolve_model(REPO, Settings(modelscope=modelscope)).model.read_bytes() == published_files[MODEL]
    assert [start for name, start in hub.downloads if name == MODEL] == [0, received_bytes if modelscope else 0]
    assert list_partial_files(home) == []


def test_download_is_shared_between_caches_through_hf_cache(hub, published_files, tmp_path, monkeypatch):
    hub.publish(REPO, published_files)
    assert resolve_model(REPO, Settings()).model.resolve().is_relative_to(tmp_path / "hf")
    monkeypatch.setenv("JEV_HOME", str(tmp_path / "another"))
    assert resolve_model(REPO, Settings()).model.read_bytes() == published_files[MODEL]
    assert hub.list_downloaded_names().count(MODEL) == 1


def test_download_resumes_after_dropped_connection(hub, published_files):
    hub.publish(REPO, published_files)
    hub.pause_offset = CHUNK_BYTES + 2**20
    hub.resume_event.set()
    assert resolve_model(REPO, Settings()).model.read_bytes() == published_files[MODEL]
    assert (MODEL, CHUNK_BYTES) in hub.downloads


def test_pull_downloads_and_converts_once_across_processes(hub, checkpoint_files):
    hub.publish("someone/checkpoint", checkpoint_files)
    hub.pause_offset = CHUNK_BYTES
    with start_pull("someone/checkpoint") as first:
        while hub.pause_offset:
            assert first.poll() is None, first.communicate()
            time.sleep(0.02)
        with start_pull("someone/checkpoint") as second:
            first_line = second.stderr.readline()
            hub.resume_event.set()
            outputs = [process.communicate() for process in (first, second)]
    assert "Waiting for another process" in first_line
    assert (first.returncode, second.returncode) == (0, 0)
    assert outputs[0][0] == outputs[1][0]
    assert sum(stderr.count("Converting") for _, stderr in outputs) == 1
    assert hub.downloads.count(("model.safetensors", 0)) == 1


def test_download_checks_free_disk_space_first(hub, published_files, checkpoint_files):
    hub.publish(REPO, published_files)
    hub.publish("someone/checkpoint", checkpoint_files)
    hub.declared_size = 10**16
    for name in (REPO, "someone/checkpoint"):
        with pytest.raises(ModelError, match=r"needs .* MB is free; free up space"):
            resolve_model(name, Settings())
    assert hub.downloads == []


@pytest.mark.skipif(os.name == "nt", reason="Windows has no limit on the size of a process's files")
def test_download_write_failure_leaves_no_model(hub, published_files, home):
    def limit_file_size():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))

    hub.publish(REPO, published_files)
    with start_pull(preexec_fn=limit_file_size) as process:
        _, stderr = process.communicate()
    assert process.returncode == 1
    assert f"cannot save {REPO}: File too large; free disk space or set HF_HOME" in stderr
    assert not list(home.rglob("*.gguf"))
    assert resolve_model(None, Settings()).model.read_bytes() == published_files[MODEL]


def test_download_with_wrong_checksum_is_deleted(hub, published_files, home):
    hub.publish(REPO, published_files)
    hub.corrupt_files.add(MODEL)
    with pytest.raises(ModelError, match="wrong checksum"):
        resolve_model(REPO, Settings())
    assert not list(home.rglob(f"*{MODEL}*"))
    hub.corrupt_files.clear()
    assert resolve_model(REPO, Settings()).model.read_bytes() == published_files[MODEL]


def test_refresh_failure_preserves_previous_model(hub, published_files):
    hub.publish(REPO, published_files)
    resolve_model(REPO, Settings())
    hub.publish(REPO, {name: data + b"\0" for name, data in published_files.items()})
    hub.corrupt_files.add("OneJev1.6-0.8B.mmproj-f16.gguf")
    with pytest.raises(ModelError, match="wrong checksum"):
        resolve_model(REPO, Settings(), refresh=True)
    assert resolve_model(REPO, Settings()).model.read_bytes() == published_files[MODEL]


def test_resolve_downloads_damaged_cached_file_again(hub, published_files):
    hub.publish(REPO, published_files)
    resolve_model(REPO, Settings()).model.write_bytes(published_files[MODEL][:-1000])
    assert resolve_model(REPO, Settings()).model.read_bytes() == published_files[MODEL]


def test_download_uses_token_for_gated_repository(hub, published_files, monkeypatch):
    hub.publish(REPO, published_files, token="hf_secret")
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    assert resolve_model(REPO, Settings()).model.name == MODEL


def test_resolve_caches_revisions_separately_and_updates_only_on_refresh(hub, published_files):
    hub.publish(REPO, published_files, revision="refs/pr/1")
    hub.publish(REPO, published_files)
    assert resolve_model(REPO, Settings()).calibration is None
    hub.publish(REPO, published_files | {"calibration.json": b'{"temperatures": {"noul": 2}}'})
    hub.downloads.clear()
    assert resolve_model(REPO, Settings()).calibration is None
    assert resolve_model(REPO, Settings(), refresh=True).calibration.exists()
    assert hub.list_downloaded_names() == ["calibration.json"]
    assert resolve_model(REPO, Settings(revision="refs/pr/1")).calibration is None
    with pytest.raises(ModelError, match="no revision 'v9'"):
        resolve_model(REPO, Settings(revision="v9"))


def test_resolve_downloads_projector_only_when_requested(hub, published_files):
    hub.publish(REPO, published_files)
    assert resolve_model(REPO, Settings(mmproj="none")).mmproj is None
    assert hub.list_downloaded_names() == [MODEL]
    assert resolve_model(REPO, Settings()).mmproj.name == "OneJev1.6-0.8B.mmproj-f16.gguf"
    assert hub.list_downloaded_names().count(MODEL) == 1


def test_download_reuses_file_in_hf_cache(hub, published_files, tmp_path):
    commit = hub.publish(REPO, published_files)
    snapshot = tmp_path / "hf/hub" / f"models--{REPO.replace('/', '--')}" / "snapshots" / commit
    snapshot.mkdir(parents=True)
    (snapshot / MODEL).write_bytes(published_files[MODEL])
    assert resolve_model(REPO, Settings()).model.samefile(snapshot / MODEL)
    assert MODEL not in hub.list_downloaded_names()


def test_resolve_converts_another_quant_of_cached_checkpoint_offline(hub, checkpoint_files):
    hub.publish("someone/checkpoint", checkpoint_files)
    resolve_model("someone/checkpoint", Settings())
    hub.shut_down()
    assert resolve_model("someone/checkpoint:f16", Settings()).model.name == "checkpoint.F16.gguf"


def test_download_rejects_path_traversal_in_listing(hub, published_files):
    hub.publish(REPO, {"../../../../Escaped.Q8_0.gguf": published_files[MODEL]})
    with pytest.raises(ModelError):
        resolve_model(REPO, Settings())
    assert hub.downloads == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config.json": b'{"architectures": ["Gemma3ForCausalLM"]}'}, "Gemma3ForCausalLM.*convert_hf_to_gguf.py"),
        ({"config.json": b'{"architectures": ["LlamaForCausalLM"], "quantization_config": {"bits": 4}}'}, "quantized"),
        ({"config.json": b'{"architectures": 3}'}, "invalid value"),
        ({"config.json": b'{"architectures": ["Gemma3ForCausalLM"], "quantization": {"bits": 4}}'}, "an MLX check"),
        ({"readout.json": b"{}"}, "^someone/checkpoint has readout.json"),
    ],
)
def test_resolve_rejects_unconvertible_checkpoint_before_downloading_weights(changes, message, hub, checkpoint_files):
    hub.publish("someone/checkpoint", checkpoint_files | changes)
    for fetch in (resolve_model, fetch_checkpoint):
        with pytest.raises(ModelError, match=message):
            fetch("someone/checkpoint", Settings())
    assert hub.list_downloaded_names() == sorted({"config.json", *changes})


def test_download_includes_reranker_score_module_subdirectory(hub, tmp_path):
    hub.publish("someone/tuned", read_files(write_reranker(tmp_path, "cross-encoder")))
    assert HEAD_TENSOR in read_header(resolve_model("someone/tuned", Settings()).model).tensors
    assert "1_LogitScore/config.json" in hub.list_downloaded_names()
