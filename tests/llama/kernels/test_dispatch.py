"""Kernel selection, and the fallback to llama.cpp's built-in kernels."""

import shutil

import llama_cpp
import pytest

from jev_gguf import Decider, JevError
from jev_gguf.conversion import convert_checkpoint
from jev_gguf.llama.kernels import build, library, ops
from jev_gguf.llama.kernels.dispatch import choose_kernels
from jev_gguf.settings import CHOICES
from tests.helpers import NOUL, generate_text, get_probabilities, make_test_image, run_cli

pytestmark = pytest.mark.skipif(not build.is_supported_platform(), reason="the kernels need Linux on x86-64")


@pytest.fixture
def library_directory(tmp_path):
    return shutil.copytree(build.LIBRARY_DIRECTORY, tmp_path / "lib")


def compute_label_logits(decider):
    result = decider.decide(generate_text(1, 150), NOUL, images=[make_test_image(1, (200, 150))], debug=True)
    return result["x_jev"]["label_logits"]["q"]


def test_kernels_are_enabled_by_default_and_capped_by_flag():
    assert choose_kernels().name in build.INSTRUCTION_SETS
    assert str(choose_kernels("avx2")) == "avx2 (--kernels is avx2)"
    assert choose_kernels("avx-vnni").name in ("avx-vnni", "avx2")
    assert CHOICES["kernels"] == ("auto", *build.INSTRUCTION_SETS, "off")
    with pytest.raises(JevError, match="kernels must be"):
        Decider("unused", kernels="sse")


def test_doctor_reports_kernels_and_reason():
    assert f"kernels    {choose_kernels()}\n" in run_cli("doctor").stdout
    assert "llama.cpp built-in (--kernels is off)" in run_cli("doctor", env={"JEV_KERNELS": "off"}).stdout


def test_build_records_error_when_compiler_is_missing(library_directory, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert build.build_libraries(library_directory).keys() == {build.HOOK_LIBRARY, *build.INSTRUCTION_SETS}
    kernels = choose_kernels(directory=library_directory)
    assert kernels.library is None
    assert "the C++ compiler no-such-compiler could not be run" in kernels.reason


@pytest.mark.parametrize(
    ("break_setup", "reason"),
    [
        (lambda patch, _: patch.setattr(llama_cpp, "__version__", "0.3.39"), "llama-cpp-python==0.3.39 is installed"),
        (lambda patch, _: patch.setenv("LLAMA_CPP_LIB_PATH", "elsewhere"), "LLAMA_CPP_LIB_PATH"),
        (lambda patch, _: patch.setattr("platform.machine", lambda: "aarch64"), "Linux on x86-64"),
        (lambda patch, _: patch.setattr("sys.platform", "win32"), "Linux on x86-64"),
        (lambda patch, _: patch.setattr(library, "_EXTRA_BUFFER_TYPES_SYMBOL", "absent"), "does not export"),
        (lambda _, directory: build.get_library_path(directory, "avx2").write_text("corrupt"), "does not load"),
        (lambda _, directory: build.get_library_path(directory, "avx2").unlink(), "not built"),
    ],
)
def test_choose_kernels_falls_back_with_reason(library_directory, monkeypatch, break_setup, reason):
    break_setup(monkeypatch, library_directory)
    kernels = choose_kernels("avx2", library_directory)
    assert kernels.library is None
    assert reason in kernels.reason


@pytest.mark.slow
def test_self_check_rejects_incorrect_kernel(tmp_path, monkeypatch):
    sources = shutil.copytree(build.SOURCE_DIRECTORY, tmp_path / "kernels")
    (conv := sources / "conv.cpp").write_text(conv.read_text().replace("window[t + tap]", "window[t]"))
    monkeypatch.setattr(build, "SOURCE_DIRECTORY", sources)
    build.compile_library(sources / "lib", "avx2", [*build.INSTRUCTION_SETS["avx2"], "-O0"])
    kernels = choose_kernels("avx2", sources / "lib")
    assert kernels.library is None
    assert "the convolution kernel failed the self-check" in kernels.reason


def test_kernel_scope_ends_on_exit():
    scope, weights = choose_kernels().create_scope(), ops.quantize_matrix([[1.0] * 32], "q8_0")
    with scope:
        ops.run_op("mul_mat", weights, weights.data[:, :32].astype("float32"))
    ops.run_op("mul_mat", weights, weights.data[:, :32].astype("float32"))
    assert scope.op_count == 1


def test_models_in_one_process_use_independent_kernels(model_dir):
    with Decider(model_dir, threads=1, kernels="off", cache_bytes=0) as reference:
        before = compute_label_logits(reference)
        with Decider(model_dir, threads=1) as custom:
            assert compute_label_logits(custom) != before
            assert compute_label_logits(reference) == before
            body = {"state": "late", "questions": NOUL}
            expected = get_probabilities(reference.submit(body).result())
            assert get_probabilities(custom.submit(body).result()) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("quant", ["f32", "f16", "q8_0", "q4_k_m"])
@pytest.mark.slow
def test_logits_are_bit_identical_for_any_thread_count(checkpoint, tmp_path, quant):
    model, logits = convert_checkpoint(checkpoint, tmp_path, quant)[0], []
    for threads in (1, 2, 3, 4):
        with Decider(model, threads=threads) as decider:
            logits.append(compute_label_logits(decider))
    assert logits == [logits[0]] * 4
