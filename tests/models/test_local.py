import os
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest

from jev_gguf import Decider, ModelError
from jev_gguf.models import filenames, manifests, resolve_model
from jev_gguf.settings import Settings
from tests.helpers import NOUL, run_cli
from tests.models.helpers import strip_converter_versions
from tests.models.hub import read_files


@pytest.mark.parametrize(
    ("model", "sibling_names", "expected_index"),
    [
        ("OneJev1.6-4B.Q4_K_M", ["OneJev1.6-4B.mmproj-Q8_0", "OneJev1.6-4B.mmproj-f16"], 1),
        ("OneJev1.6-4B.i1-IQ4_XS", ["OneJev1.6-9B.Q8_0", "OneJev1.6-9B.mmproj-f16", "OneJev1.6-4B.mmproj-f16"], 2),
        ("GLM-OCR-Q8_0", ["Other-Q8_0", "mmproj-Other-f16", "mmproj-GLM-OCR-Q8_0"], 2),
        ("Qwen3.5-4B-UD-Q4_K_XL", ["mmproj-F32", "mmproj-BF16", "mmproj-F16"], 2),
        ("tiny.F32", ["tiny.mmproj-F16", "tiny.mmproj-F32"], 1),
        ("renamed", ["._OneJev1.6-4B.mmproj-f16", "OneJev1.6-4B.mmproj-f16"], 1),
        ("Qwen3.5-4B-Q8_0", ["OneJev1.6-4B.Q8_0", "OneJev1.6-4B.mmproj-f16"], None),
    ],
)
def test_projector_is_selected_by_file_name(model, sibling_names, expected_index):
    names = [f"{name}.gguf" for name in (model, *sibling_names)]
    expected = [] if expected_index is None else [names[1 + expected_index]]
    assert filenames.rank_projectors(names[0], names)[:1] == expected


def test_quant_matches_exactly_and_case_insensitively():
    names = ["m.BF16.gguf", "m.fp16.gguf", "m.IQ4_XS.gguf", "m.Q2_K.gguf", "m.Q2_K_S.gguf", "m-UD-Q4_K_XL.gguf"]
    for quant, name in zip(["bf16", "F16", "iq4_xs", "Q2_K", "q2_k_s", "Q4_K_XL"], names, strict=True):
        assert filenames.choose_model(names, quant, "source") == name
    with pytest.raises(ModelError, match="several Q8_0 models"):
        filenames.choose_model(["a.Q8_0.gguf", "b.Q8_0.gguf"], None, "source")


def test_checkpoint_is_reconverted_only_when_it_changes(checkpoint, tmp_path, home):
    directory = shutil.copytree(checkpoint, tmp_path / "my model [v2]")
    first = resolve_model(directory, Settings())
    mtime_ns = first.model.stat().st_mtime_ns
    assert resolve_model(str(directory / ".." / directory.name), Settings(quant="q8_0")) == first
    assert first.model.stat().st_mtime_ns == mtime_ns
    (directory / "calibration.json").write_text('{"temperatures": {"noul": 2}}')
    second = resolve_model(directory, Settings())
    assert list((home / "converted").iterdir()) == [second.model.parent] != [first.model.parent]


@pytest.mark.parametrize("on_hub", [False, True])
def test_checkpoint_without_processor_config_serves_text(on_hub, hub, checkpoint, decider, projector_file, tmp_path):
    directory = shutil.copytree(checkpoint, tmp_path / "tuned", ignore=shutil.ignore_patterns("*processor_config.json"))
    hub.publish("someone/tuned", read_files(directory))
    name = "someone/tuned" if on_hub else directory
    with Decider(name, quant="f32", mmproj="none", threads=1) as text_only:
        assert text_only.decide("late", NOUL)["answers"] == decider.decide("late", NOUL)["answers"]
    converted = resolve_model(name, Settings(quant="f32", mmproj=projector_file))
    assert converted.mmproj == projector_file
    # The text-only conversion is not served as the full model, and it survives the error.
    with pytest.raises(ModelError, match=r"no image processor config.*--mmproj none"):
        resolve_model(name, Settings(quant="f32"))
    assert converted.model.exists()


def test_convert_and_pull_can_omit_projector(checkpoint, tmp_path):
    directory = shutil.copytree(checkpoint, tmp_path / "tuned", ignore=shutil.ignore_patterns("*processor_config.json"))
    for command in (["convert", directory, "--out", tmp_path / "out"], ["pull", directory]):
        [path] = run_cli(*command, "--mmproj", "none", "--quant", "bf16").stdout.splitlines()
        assert path.endswith("tuned.BF16.gguf")


def test_conversion_is_shared_by_text_only_and_vision_starts(checkpoint):
    first, second = (resolve_model(checkpoint, Settings(quant="bf16", mmproj=mmproj)) for mmproj in ("none", None))
    assert first.model == second.model
    assert second.mmproj.exists()


@pytest.mark.parametrize("on_hub", [False, True])
def test_resolve_rejects_cached_conversion_that_omitted_adapter(on_hub, hub, checkpoint, tmp_path, home, monkeypatch):
    directory = shutil.copytree(checkpoint, tmp_path / "tuned")
    (directory / "adapter_config.json").write_text("{}")
    hub.publish("someone/tuned", read_files(directory))
    name = "someone/tuned" if on_hub else directory
    with monkeypatch.context() as first_release:
        first_release.setattr("jev_gguf.common.adapters.find_adapter_files", lambda names: [])
        resolve_model(name, Settings(quant="bf16"))
    strip_converter_versions(home)
    with pytest.raises(ModelError, match="has an adapter"):
        resolve_model(name, Settings(quant="bf16"))


def test_resolve_rejects_standalone_adapter_but_ignores_one_next_to_gguf(hub, model_file, tmp_path):
    (directory := tmp_path / "lora").mkdir()
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (directory / name).write_text("{}")
    hub.publish("someone/lora", read_files(directory))
    for name in (directory, "someone/lora"):
        with pytest.raises(ModelError, match=r"only an adapter.*merge_and_unload"):
            resolve_model(name, Settings())
    assert hub.downloads == []
    (directory / "merged.gguf").symlink_to(model_file)
    assert resolve_model(directory, Settings()).model.name == "merged.gguf"


@pytest.mark.parametrize(
    ("architecture", "fields", "tensor", "message"),
    [
        ("qwen35", {"qwen35.rope.dimension_sections": [11, 11, 10]}, "blk.0.ssm_dt", "Ollama.*three RoPE sections"),
        ("qwen35moe", {"qwen35moe.rope.dimension_sections": [11, 11, 10]}, "v.pos_embed.weight", "sections, vision"),
        ("gemma3", {}, "v.blk.0.attn_q.weight", "Ollama.*vision tensors"),
        ("gptoss", {}, "token_embd.weight", "Ollama.*gptoss"),
        ("qwen35", {"general.type": "adapter"}, "blk.0.ffn_up.weight.lora_a", "only an adapter.*llama-export-lora"),
    ],
)
def test_unsupported_gguf_error_names_its_layout(architecture, fields, tensor, message, tmp_path):
    writer = gguf.GGUFWriter(blob := tmp_path / "sha256-81fb60c7", architecture)
    writer.add_block_count(1)
    for key, value in fields.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.add_tensor(tensor, np.zeros(8, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with pytest.raises(ModelError, match=message) as error_info:
        Decider(blob)
    assert "again" not in str(error_info.value)


def test_conversion_killed_before_rename_leaves_no_model(checkpoint, home):
    script = (
        "import os, pathlib, sys; from jev_gguf.cli import main; rename = pathlib.Path.rename\n"
        "pathlib.Path.rename = lambda old, new: os._exit(9) if old.is_dir() else rename(old, new)\n"
        "main(['pull', sys.argv[1]])"
    )
    assert subprocess.run([sys.executable, "-c", script, checkpoint], capture_output=True).returncode == 9
    assert list(home.rglob("*.gguf"))
    assert manifests.list_cached_models() == []
    files = resolve_model(checkpoint, Settings())
    assert list((home / "converted").iterdir()) == [files.model.parent]


def test_resolve_finds_model_in_moved_cache_without_heavy_imports(hub, checkpoint_files, home):
    hub.publish("someone/checkpoint", checkpoint_files)
    resolve_model("someone/checkpoint", Settings())
    hub.shut_down()
    script = (
        "import sys; from jev_gguf.models import resolve_model; from jev_gguf.settings import Settings\n"
        "resolve_model('someone/checkpoint', Settings())\n"
        "print(*{'gguf', 'huggingface_hub', 'numpy'} & set(sys.modules))"
    )
    environment = os.environ | {"JEV_HOME": str(home.rename(home.with_name("moved")))}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "\n"


def test_cache_with_newer_layout_is_rejected_and_unmodified(home, checkpoint):
    home.mkdir()
    (home / "VERSION").write_text("2\n")
    with pytest.raises(ModelError, match=r"layout '2'.*upgrade jev-gguf"):
        resolve_model(checkpoint, Settings())
    assert os.listdir(home) == ["VERSION"]  # noqa: PTH208


@pytest.mark.parametrize(
    ("arguments", "message", "hint"),
    [
        ("fit {tmp}/absent.gguf", "does not exist", "specify a GGUF file"),
        ("fit {tmp}/half.gguf", "is truncated", "download or convert it again"),
        ("fit {tmp}/page.gguf", "is not a GGUF file", "specify a .gguf file"),
        ("fit {projector}", "is a projector", "--mmproj"),
        ("fit {model} --mmproj {tmp}/other/wide.gguf", "projector of another model", "--mmproj none"),
        ("fit {model} --mmproj {model}", "is not a projector", "--mmproj none"),
        ("pull someone/gated", "is gated", "HF_TOKEN"),
        ("pull someone/absent", "was not found on", "check the name"),
        ("pull someone/gated:Q9_Z", "has no Q9_Z model", "Q4_K_M, Q8_0"),
        ("pull OneJev1.6:0.8b --quant q9", "cannot convert to 'Q9'", "Q4_K_M"),
    ],
)
@pytest.mark.slow
def test_cli_error_is_one_line_with_hint(
    arguments, message, hint, hub, published_files, tmp_path, model_file, projector_file, write_community_gguf
):
    hub.publish("someone/gated", published_files, token="hf_secret")
    (tmp_path / "half.gguf").write_bytes(model_file.read_bytes()[: 2**20])
    (tmp_path / "page.gguf").write_text("<!DOCTYPE html>")
    (tmp_path / "other").mkdir()
    write_community_gguf(projector_file, tmp_path / "other/wide.gguf", {"clip.vision.projection_dim": 4096})
    paths = {"tmp": tmp_path, "model": model_file, "projector": projector_file}
    result = run_cli(*(argument.format(**paths) for argument in arguments.split()))
    (line,) = (line for line in result.stderr.splitlines() if not line.startswith("Downloading"))
    assert result.returncode == 1
    assert message in line
    assert hint in line
