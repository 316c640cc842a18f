"""No model silently gets another model's prompt format, and non-causal models are rejected."""

import json
import shutil

import pytest
from click.testing import CliRunner

from bench.harness.random_model import rewrite_gguf
from jev_gguf import Decider, ModelError
from jev_gguf.cli import main
from jev_gguf.gguf_header import read_header
from jev_gguf.inference import readout_check
from jev_gguf.models import resolve_model
from jev_gguf.models.removal import remove_models
from jev_gguf.schema.calibration import Calibration, FittedOn
from jev_gguf.settings import Settings
from tests.helpers import NOUL
from tests.models.helpers import strip_converter_versions

CONFIG = {"format_id": "flide-template-v1", "prompt": "Custom: {{ state }}\n", "temperature": "@fit.json#all"}
SIDECAR_FILES = {"decision_config.json": json.dumps(CONFIG).encode(), "fit.json": b'{"all": 2}'}


def render_prompt(model, **settings):
    with Decider(model, threads=1, mmproj="none", **settings) as decider:
        return decider.decide("late", NOUL, debug=True)["x_jev"]["prompts"]["q"]


@pytest.fixture
def untagged_model_factory(model_file, write_community_gguf, tmp_path):
    def write_model(name, changes=None, directory="models"):
        (tmp_path / directory).mkdir(exist_ok=True)
        write_community_gguf(
            model_file, tmp_path / directory / name, {"general.name": "Checkpoint 1200"} | (changes or {})
        )
        return tmp_path / directory / name

    return write_model


@pytest.fixture
def passing_check(monkeypatch):
    """Make the random-weight model pass the readout check."""
    monkeypatch.setattr(readout_check, "compute_correct_probability", lambda *arguments: 0.9)


@pytest.mark.parametrize(
    ("name", "changes", "directory"),
    [
        ("OneJev1.6-4B.Q8_0.gguf", {}, "models"),
        ("judge.gguf", {"general.name": "Onejev1.6 4B"}, "models"),
        ("model-q8_0.gguf", {}, "onejev-4b"),
    ],
)
def test_untagged_onejev_is_detected_by_any_name(untagged_model_factory, home, name, changes, directory):
    assert "<state>" in render_prompt(untagged_model_factory(name, changes, directory))
    assert not list(home.glob("verdicts/*"))


def test_untagged_model_failing_check_requires_format(untagged_model_factory):
    model = untagged_model_factory("judge.gguf", directory="onejev")
    with pytest.raises(ModelError, match=r"judge is not named OneJev, and fails the readout check.*--format"):
        render_prompt(model)
    with pytest.raises(ModelError, match="is not named OneJev"):
        render_prompt(model, name="OneJev")
    assert "<state>" in render_prompt(model, format="onejev")


def test_untagged_model_passing_check_logs_prompt_format(untagged_model_factory, passing_check, caplog):
    assert "<state>" in render_prompt(untagged_model_factory("Qwen3.5-4B-Q8_0.gguf"))
    assert "is not named OneJev, but passes the readout check with OneJev's prompt" in caplog.text


def test_conversion_failing_check_logs_warning(model_file, caplog):
    assert "<state>" in render_prompt(model_file)
    assert "which its conversion recorded, so its answers may be noise" in caplog.text


@pytest.mark.parametrize("name", ["JevK5-4B", "jebadiah_9b", "decider-0.8B", "Darwin-27B-ZTC"])
def test_family_with_custom_prompt_is_rejected_despite_passing_check(untagged_model_factory, passing_check, name):
    model = untagged_model_factory(f"{name}.Q8_0.gguf")
    with pytest.raises(ModelError, match=r"which has a custom prompt; pass --format"):
        render_prompt(model)
    assert "<state>" in render_prompt(model, format="chat", readout="letters")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("decision_config.json", '{"format_id": "d3-code-readout-v1"}', "with the format 'd3-code-readout-v1'"),
        ("decision_config.json", '{"format_version": 1}', "with no format_id"),
        ("decision_config.json", "[]", "with no format_id"),
        ("decision_config.json", "{", "not valid JSON"),
        ("temperatures.json", "{}", "has temperatures.json, which defines"),
    ],
)
def test_unsupported_sidecar_file_is_rejected(untagged_model_factory, name, content, message):
    model = untagged_model_factory("OneJev-tuned.gguf")
    model.with_name(name).write_text(content)
    with pytest.raises(ModelError, match=message):
        render_prompt(model)
    assert "<state>" in render_prompt(model, format="onejev")


def test_sidecar_files_next_to_several_models_apply_to_none(untagged_model_factory):
    onejev, other_model = untagged_model_factory("OneJev1.6-4B.gguf"), untagged_model_factory("judge.Q8_0.gguf")
    for name, content in SIDECAR_FILES.items():
        other_model.with_name(name).write_bytes(content)
    assert "<state>" in render_prompt(onejev)
    with pytest.raises(ModelError, match="is in a directory with several models"):
        render_prompt(other_model)
    onejev.rename(onejev.with_name("judge.Q4_K_M.gguf"))
    assert render_prompt(other_model) == "Custom: late\n"


@pytest.mark.parametrize("path", ["judge.Q8_0.gguf", "large/judge.Q8_0.gguf"])
def test_sidecar_files_are_downloaded_with_gguf(hub, untagged_model_factory, path):
    hub.publish(
        "someone/judge-GGUF", {path: untagged_model_factory("m.gguf").read_bytes(), "other.json": b"{}"} | SIDECAR_FILES
    )
    assert render_prompt("someone/judge-GGUF") == "Custom: late\n"
    assert hub.list_downloaded_names() == sorted([path, *SIDECAR_FILES])


@pytest.mark.parametrize("sidecar_directory", ["Q8_0", "."])
def test_sidecar_files_are_found_in_quant_directory_or_parent(untagged_model_factory, tmp_path, sidecar_directory):
    model = untagged_model_factory("judge.gguf", directory="Q8_0")
    for name, content in SIDECAR_FILES.items():
        (tmp_path / sidecar_directory / name).write_bytes(content)
    assert render_prompt(model) == "Custom: late\n"


def test_sidecar_files_in_subdirectory_override_repository_root(hub, untagged_model_factory):
    subdirectory_files = {f"large/{name}": content for name, content in SIDECAR_FILES.items()}
    files = {"large/judge.Q8_0.gguf": untagged_model_factory("m.gguf").read_bytes(), "decision_config.json": b"{}"}
    hub.publish("someone/judge-GGUF", files | subdirectory_files)
    assert render_prompt("someone/judge-GGUF") == "Custom: late\n"
    hub.shut_down()
    assert render_prompt("someone/judge-GGUF") == "Custom: late\n"


def test_sidecar_files_still_apply_after_second_model_download(hub, untagged_model_factory):
    models = dict.fromkeys(
        ["OneJev-small.Q8_0.gguf", "OneJev-large.Q4_0.gguf"], untagged_model_factory("m.gguf").read_bytes()
    )
    hub.publish("someone/judges", models | SIDECAR_FILES)
    resolve_model("someone/judges:Q4_0", Settings())
    assert render_prompt("someone/judges:Q8_0") == "Custom: late\n"


def test_family_is_detected_by_repository_name(hub, untagged_model_factory, passing_check):
    hub.publish("someone/JevK5-GGUF", {"k5.Q8_0.gguf": untagged_model_factory("m.gguf").read_bytes()})
    with pytest.raises(ModelError, match="is named as a JevK5 model"):
        render_prompt("someone/JevK5-GGUF")


def test_refresh_preserves_user_added_sidecar_files(hub, untagged_model_factory):
    files = {"judge.Q8_0.gguf": untagged_model_factory("m.gguf").read_bytes()}
    hub.publish("someone/judge", files | SIDECAR_FILES)
    resolve_model("someone/judge", Settings())
    hub.publish("someone/judge", files)
    model = resolve_model("someone/judge", Settings(), refresh=True).model
    assert not model.with_name("decision_config.json").exists()
    for name, content in SIDECAR_FILES.items():
        model.with_name(name).write_bytes(content)
    resolve_model("someone/judge", Settings(), refresh=True)
    assert render_prompt("someone/judge") == "Custom: late\n"


def test_jev_calibration_is_not_treated_as_sidecar_file(untagged_model_factory):
    model = untagged_model_factory("OneJev1.6-4B.gguf")
    model.with_name("temperatures.json").write_text(Calibration(fitted_on=FittedOn("OneJev", "0", 1)).dumps())
    assert "<state>" in render_prompt(model)


def test_sidecar_files_override_reranker_name(untagged_model_factory):
    model = untagged_model_factory("judge.gguf", {"general.name": "Judge and reranker"})
    for name, content in SIDECAR_FILES.items():
        model.with_name(name).write_bytes(content)
    assert render_prompt(model) == "Custom: late\n"


@pytest.mark.parametrize("source", ["gguf", "subdirectory", "checkpoint"])
def test_model_cached_without_sidecar_files_is_refetched(hub, model_file, checkpoint_files, home, monkeypatch, source):
    files = checkpoint_files if source == "checkpoint" else {"judge.Q8_0.gguf": model_file.read_bytes()}
    prefix = "large/" if source == "subdirectory" else ""
    hub.publish("someone/judge", {prefix + name: content for name, content in (files | SIDECAR_FILES).items()})
    with monkeypatch.context() as previous_release:  # simulate a release with no support for sidecar files
        previous_release.setattr("jev_gguf.formats.sidecar_files.SIDECAR_FILENAMES", ())
        assert "<state>" in render_prompt("someone/judge")
    strip_converter_versions(home)
    assert render_prompt("someone/judge") == "Custom: late\n"
    hub.shut_down()
    assert render_prompt("someone/judge") == "Custom: late\n"


@pytest.mark.parametrize("has_sidecar_files", [True, False])
def test_gemma_variant_copies_sidecar_files_from_checkpoint(hub, gemma_dir, tmp_path, home, has_sidecar_files):
    tags = {"{arch}.decision.type": "newer", "tokenizer.chat_template.systemone": "Embedded template: {{ state }}"}
    model = rewrite_gguf(gemma_dir / "tiny-gemma4.F32.gguf", tmp_path / "m.gguf", tags)
    hub.publish("OmniJev/OneJev1.7g-31B-GGUF", {"OneJev1.7g-31B-Q8_0.gguf": model.read_bytes()})
    if has_sidecar_files:
        hub.publish("OmniJev/OneJev1.7g-31B", {"config.json": b"{}", "model.safetensors": b"large"} | SIDECAR_FILES)
        assert render_prompt("OneJev1.7g:31b") == "Custom: late\n"
    else:
        with pytest.raises(ModelError, match="--format systemone"):
            render_prompt("OneJev1.7g:31b")
    assert hub.list_downloaded_names() == sorted(
        ["OneJev1.7g-31B-Q8_0.gguf", *(SIDECAR_FILES if has_sidecar_files else ())]
    )
    hub.shut_down()
    assert render_prompt("OneJev1.7g:31b", format="systemone") == "Embedded template: late"
    remove_models(["OneJev1.7g:31b"], Settings())
    assert not list(home.glob("downloads/*/*"))


def test_checkpoint_with_unknown_prompt_is_rejected_before_download(hub, checkpoint_files):
    hub.publish("someone/judge", checkpoint_files | {"decision_config.json": b'{"format_id": "other-v2"}'})
    with pytest.raises(ModelError, match=r"judge has a decision_config\.json with the format 'other-v2'"):
        resolve_model("someone/judge", Settings())
    assert "model.safetensors" not in hub.list_downloaded_names()
    assert CliRunner().invoke(main, ["pull", "someone/judge", "--format", "onejev"]).exit_code == 0
    assert "<state>" in render_prompt("someone/judge", format="onejev")
    with pytest.raises(ModelError, match="with the format 'other-v2'"):
        render_prompt("someone/judge")


def test_local_checkpoint_of_other_family_is_rejected_before_conversion(checkpoint, tmp_path, home):
    source = shutil.copytree(checkpoint, tmp_path / "Jebadiah-4B")
    for command in (["pull", source], ["convert", source, "--out", tmp_path / "out"]):
        result = CliRunner().invoke(main, list(map(str, command)))
        assert (result.exit_code, "is named as a Jebadiah model" in result.output) == (1, True)
    assert not list(tmp_path.rglob("*.gguf"))


def test_pull_warns_if_model_requires_format(untagged_model_factory, caplog):
    result = CliRunner().invoke(
        main, ["pull", str(untagged_model_factory("m.gguf", {"qwen35.decision.type": "newer"}))]
    )
    assert (result.exit_code, "--format systemone" in caplog.text) == (0, True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"qwen35.attention.causal": False}, "non-causal"),
        ({"qwen35.pooling_type": 3}, "an embedding model"),
        ({"general.architecture": "modern-bert"}, r"an encoder .*\(modern-bert\)"),
        ({"general.architecture": "llada"}, "non-causal"),
    ],
)
def test_pull_rejects_non_causal_model_despite_format(hub, untagged_model_factory, changes, message):
    hub.publish("someone/m-GGUF", {"m.gguf": untagged_model_factory("m.gguf", changes).read_bytes()})
    with pytest.raises(ModelError, match=message):
        resolve_model("someone/m-GGUF", Settings(format="chat"), refresh=True)


@pytest.mark.parametrize(
    "config",
    [
        {"architectures": ["BertForSequenceClassification"], "model_type": "bert"},
        {"architectures": ["XLMRobertaModel"], "model_type": "xlm-roberta"},
        {"architectures": ["T5ForConditionalGeneration"], "model_type": "t5", "is_encoder_decoder": True},
        {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "is_causal": False},
    ],
)
def test_encoder_checkpoint_is_rejected_before_download(hub, config):
    hub.publish("someone/encoder", {"config.json": json.dumps(config).encode(), "model.safetensors": b"weights"})
    with pytest.raises(ModelError, match=r"someone/encoder is an encoder.*serve it with llama-server") as error_info:
        resolve_model("someone/encoder", Settings(format="chat"), refresh=True)
    assert "convert" not in str(error_info.value)
    assert hub.list_downloaded_names() == ["config.json"]


def test_conversion_without_sidecar_files_records_version_and_format(model_file):
    fields = read_header(model_file).fields
    assert (fields["jev.version"], fields["jev.format"]) == (2, "onejev")
