"""Each kind of model name resolves to the random-weight model, and resolves again offline."""

import io
import json
import shutil

import pytest
from PIL import Image

from convert.standin import write_checkpoint
from jev_gguf import Decider, ModelError
from jev_gguf.models import export_model, fetch_checkpoint, resolve_model
from jev_gguf.settings import Settings
from tests.helpers import run_cli, run_server
from tests.models.hub import compute_sha256, read_files

GGUF_REPO = "mradermacher/OneJev1.6-0.8B-GGUF"
QUESTIONS = {"red": {"type": "noul", "instructions": "The image is red"}}
MANIFEST = {
    "manifest_version": 2,
    "execution": {"family": "letter_readout", "checkpoint": {"repo": "OmniJev/OneJev1.6-9B", "revision": "v1.6"}},
    "preprocess": {"template": "qev-labels-v2", "slot_rule": "exclusion-256", "noul_first": True},
    "postprocess": {"confidence": "uniform-margin", "rounding": 6, "chunked_choice": True},
}


def build_package(manifest=MANIFEST, **extra_checksums):
    files = {
        "variants.json": json.dumps({"variants": ["0.8b", "9b"]}).encode(),
        "9b/model.json": json.dumps(manifest).encode(),
    }
    checksums = {name: compute_sha256(data) for name, data in files.items()} | extra_checksums
    return files | {"SHA256SUMS": "".join(f"{digest}  ./{name}\n" for name, digest in checksums.items()).encode()}


def write_files(directory, files):
    for name, data in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data)
    return directory


def decide_on_red_image(decider):
    image_file = io.BytesIO()
    Image.new("RGB", (64, 64), "red").save(image_file, "PNG")
    return decider.decide("A swatch.", QUESTIONS, images=[image_file.getvalue()])


@pytest.fixture
def published_layouts(hub, tmp_path, published_files, checkpoint_files, community_directory, write_community_gguf):
    """Publish every supported layout, on the hub and on disk."""
    split = tmp_path / "split" / "Q8_0"
    split.mkdir(parents=True)
    write_community_gguf(
        community_directory / "OneJev1.6-0.8B.Q8_0.gguf", split / "OneJev-Q8_0.gguf", {}, split_max_tensors=20
    )
    shutil.copy(community_directory / "OneJev1.6-0.8B.mmproj-f16.gguf", split.parent / "mmproj-F16.gguf")
    hub.publish("someone/OneJev-split-GGUF", read_files(split.parent) | {"OneJev-Q4_0.gguf": b"unused"})
    hub.publish(GGUF_REPO, published_files)
    hub.publish("OmniJev/OneJev1.6-27B", checkpoint_files)
    hub.publish("OmniJev/OneJev1.6-9B", checkpoint_files, revision="v1.6")
    hub.publish("verdict-models/OneJev1.6", build_package())
    write_files(tmp_path / "package", build_package())


@pytest.mark.parametrize(
    ("model", "quant", "expected_name"),
    [
        (None, None, "OneJev1.6-0.8B"),
        ("OneJev1.6:0.8b", None, "OneJev1.6-0.8B"),
        ("onejev1.6:27B", "f32", "OneJev1.6-27B"),
        ("verdict-models/OneJev1.6:9b", "f32", "OneJev1.6-9B"),
        ("{tmp}/package:9B", "f32", "OneJev1.6-9B"),
        (f"{GGUF_REPO}:q8_0", None, "OneJev1.6-0.8B"),
        ("someone/OneJev-split-GGUF", None, "OneJev"),
        ("OmniJev/OneJev1.6-27B:F32", None, "OneJev1.6-27B"),
        ("{checkpoint}", "f32", "{checkpoint.name}"),
        ("{community}/OneJev1.6-0.8B.Q8_0.gguf", None, "OneJev1.6-0.8B"),
    ],
)
@pytest.mark.slow
def test_model_name_resolves_and_restarts_offline(
    model, quant, expected_name, published_layouts, hub, decider, tmp_path, checkpoint, community_directory
):
    paths = {"tmp": tmp_path, "checkpoint": checkpoint, "community": community_directory}
    model = model and model.format(**paths)
    with Decider(model, quant=quant, context=2048, threads=1, gpu_layers=0) as first:
        response = decide_on_red_image(first)
    assert response["model"] == expected_name.format(**paths)
    expected_probability = decide_on_red_image(decider)["answers"]["red"]["noul"]
    assert response["answers"]["red"]["noul"] == pytest.approx(expected_probability, abs=1e-5)

    hub.requests.clear()
    resolve_model(model, Settings(quant=quant))
    assert hub.requests == []
    hub.shut_down()
    with Decider(model, quant=quant, context=2048, threads=1, gpu_layers=0) as restarted:
        assert decide_on_red_image(restarted) == response


@pytest.mark.slow
def test_pulled_model_is_listed_and_served_offline(hub, published_files):
    hub.publish(GGUF_REPO, published_files)
    assert "No models yet" in run_cli("models").stdout
    pulled = run_cli("pull", "OneJev1.6:0.8b")
    assert [line.rpartition("0.8B.")[2] for line in pulled.stdout.splitlines()] == ["Q8_0.gguf", "mmproj-f16.gguf"]
    assert hub.list_downloaded_names() == ["OneJev1.6-0.8B.Q8_0.gguf", "OneJev1.6-0.8B.mmproj-f16.gguf"]
    hub.shut_down()
    _, row, _ = run_cli("models").stdout.splitlines()
    assert row.split()[:2] == ["OneJev1.6:0.8b", "Q8_0"]
    with run_server("OneJev1.6:0.8b", "--quant", "q8_0") as server:
        response = server.client.post("/v1/systemone", json={"state": "A swatch.", "questions": QUESTIONS})
    assert response.json()["model"] == "OneJev1.6-0.8B"


@pytest.mark.parametrize("name", ["OneJev1.6", "OneJev1.6:7b", "verdict-models/OneJev1.6"])
def test_pull_of_family_name_fails_and_lists_sizes(name, hub):
    hub.publish("verdict-models/OneJev1.6", build_package())
    result = run_cli("pull", name)
    assert result.returncode == 1
    assert "OneJev1.6:9b (9.4B parameters, 10.0 GB at Q8_0)" in result.stderr


def test_gemma_variant_prefers_published_gguf_over_checkpoint(hub, gemma_dir, tmp_path):
    hub.publish("OmniJev/OneJev1.7g-31B", read_files(write_checkpoint(tmp_path / "checkpoint", "tiny-gemma4")))
    gguf = (gemma_dir / "tiny-gemma4.F32.gguf").read_bytes()
    hub.publish("OmniJev/OneJev1.7g-31B-GGUF", {"OneJev1.7g-31B-Q8_0.gguf": gguf, "OneJev1.7g-31B-IQ3_M.gguf": gguf})
    published = resolve_model("OneJev1.7g:31b", Settings(quant="iq3_m"))
    assert (published.name, hub.list_downloaded_names()) == ("OneJev1.7g-31B", ["OneJev1.7g-31B-IQ3_M.gguf"])
    with Decider("onejev1.7G:31B", quant="f16", format="chat", readout="letters", threads=1) as converted:
        assert decide_on_red_image(converted)["model"] == "OneJev1.7g-31B"
    with pytest.raises(ModelError, match=r"choose one of OneJev1\.7g:31b \(31\.3B"):
        resolve_model("OneJev1.7g:27b", Settings())


def test_unpublished_quant_is_converted(hub, published_files, checkpoint_files):
    hub.publish(GGUF_REPO, published_files)
    hub.publish("OmniJev/OneJev1.6-0.8B", checkpoint_files)
    assert resolve_model("OneJev1.6:0.8b", Settings(quant="bf16")).model.name == "OneJev1.6-0.8B.BF16.gguf"
    assert not [name for name in hub.list_downloaded_names() if name.endswith((".gguf", ".onnx", ".md"))]


def test_outage_does_not_trigger_checkpoint_download(hub, checkpoint_files):
    hub.publish("OmniJev/OneJev1.6-0.8B", checkpoint_files)
    hub.failing_repos.add(GGUF_REPO)
    with pytest.raises(ModelError, match=r"HTTP 503.*try again"):
        resolve_model("OneJev1.6:0.8b", Settings())
    assert hub.downloads == []


def test_model_aliases_share_one_conversion(hub, checkpoint_files, home):
    hub.publish("OmniJev/OneJev1.6-9B", checkpoint_files)
    hub.publish(
        "verdict-models/OneJev1.6",
        build_package(
            MANIFEST | {"execution": {}, "family": "letter_readout", "checkpoint": {"repo": "OmniJev/OneJev1.6-9B"}}
        ),
    )
    names = ["OneJev1.6:9b", "verdict-models/OneJev1.6:9b", "https://huggingface.co/OmniJev/OneJev1.6-9B"]
    assert len({resolve_model(name, Settings()).model for name in names}) == 1
    assert len({fetch_checkpoint(name, Settings()) for name in names}) == 1
    assert hub.list_downloaded_names().count("model.safetensors") == 1
    shutil.rmtree(home / "downloads")
    hub.shut_down()
    assert resolve_model(names[0], Settings()).model.exists()


def test_default_model_falls_back_with_warning_until_pulled(hub, published_files, checkpoint_files, caplog):
    hub.publish("HuggingFaceTB/SmolVLM-256M-Instruct", checkpoint_files)
    for expects_hub_request in (True, False):
        caplog.clear()
        hub.requests.clear()
        assert resolve_model(None, Settings()).name == "SmolVLM-256M-Instruct"
        assert "THE DEFAULT MODEL, OneJev1.6:0.8b, IS NOT AVAILABLE" in caplog.text
        assert bool(hub.requests) == expects_hub_request
    with pytest.raises(ModelError, match="was not found on"):
        resolve_model("OneJev1.6:0.8b", Settings())

    hub.publish(GGUF_REPO, published_files)
    resolve_model(None, Settings(), refresh=True)
    caplog.clear()
    assert resolve_model(None, Settings()).name == "OneJev1.6-0.8B"
    assert caplog.text == ""


def test_fallback_model_defaults_to_f16(hub, checkpoint_files):
    fallback_model = "HuggingFaceTB/SmolVLM-256M-Instruct"
    hub.publish(fallback_model, checkpoint_files)
    for name in (None, fallback_model):
        for quant, expected in (("q8_0", "Q8_0"), (None, "F16")):
            assert resolve_model(name, Settings(quant=quant)).model.name == f"SmolVLM-256M-Instruct.{expected}.gguf"


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("HuggingFaceTB/SmolVLM-256M-Instruct", "SmolVLM-256M-Instruct.F16.gguf"),
        ("OneJev1.6:27b", "OneJev1.6-27B.Q8_0.gguf"),
        ("OmniJev/OneJev1.6-27B:bf16", "OneJev1.6-27B.BF16.gguf"),
        ("verdict-models/OneJev1.6:9b", "OneJev1.6-9B.Q8_0.gguf"),
        ("{checkpoint}:f16", "tiny.F16.gguf"),
    ],
)
def test_export_uses_same_file_name_as_serving(
    name, file, published_layouts, hub, checkpoint, checkpoint_files, tmp_path
):
    hub.publish("HuggingFaceTB/SmolVLM-256M-Instruct", checkpoint_files)
    assert export_model(name.format(checkpoint=checkpoint), tmp_path / "out", Settings())[0].name == file


@pytest.mark.parametrize(
    ("tag", "quant", "message"), [("v2", None, "omit :v2"), ("F16", "f32", "only one"), ("Q9_9", None, "choose one")]
)
def test_export_rejects_invalid_tag(tag, quant, message, hub, checkpoint_files, tmp_path):
    hub.publish("someone/checkpoint", checkpoint_files)
    with pytest.raises(ModelError, match=message):
        export_model(f"someone/checkpoint:{tag}", tmp_path / "out", Settings(quant=quant))
    assert hub.downloads == []


def test_modelscope_uses_separate_names_branch_and_token(hub, checkpoint_files, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "for-hugging-face")
    monkeypatch.setenv("MODELSCOPE_API_TOKEN", "for-modelscope")
    hub.publish("sgyaqing/OneJev1.6", build_package(), revision="master")
    hub.publish("OmniJev/OneJev1.6-9B", checkpoint_files, revision="v1.6", token="for-modelscope")
    assert resolve_model("verdict-models/OneJev1.6:9b", Settings(modelscope=True)).mmproj.exists()
    assert all(path.startswith("/api/v1/models/") for path, _ in hub.requests)
    assert {headers["cookie"] for _, headers in hub.requests} == {"m_session_id=for-modelscope"}
    assert "for-hugging-face" not in repr(hub.requests)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (build_package() | {"9b/model.json": json.dumps(MANIFEST, indent=1).encode()}, r"model.json does not match"),
        (build_package() | {"variants.json": b'{"variants": ["9b"]}'}, r"variants.json does not match"),
        (build_package(**{"9b/model.safetensors": "0" * 64}), r"model.safetensors does not match"),
        (build_package() | {"SHA256SUMS": b"checksums"}, r"line 1 of .*SHA256SUMS"),
        (build_package() | {"model.json": b"{}"}, r"both variants.json and model.json"),
        (build_package(MANIFEST | {"manifest_version": 3}), r"manifest_version 3.*upgrade"),
        (build_package(MANIFEST | {"preprocess": {"template": "decider-v5"}}), r"template 'decider-v5'"),
        (build_package(MANIFEST | {"execution": {"family": "letter_readout"}}), r"needs `checkpoint`"),
        ({"variants.json": b'{"variants": ["../9b"]}'}, r"a list of subdirectory names"),
    ],
)
def test_resolve_rejects_invalid_package(files, message, hub, checkpoint_files, tmp_path):
    hub.publish("OmniJev/OneJev1.6-9B", checkpoint_files, revision="v1.6")
    with pytest.raises(ModelError, match=message):
        resolve_model(f"{write_files(tmp_path / 'package', files)}:9b", Settings())
