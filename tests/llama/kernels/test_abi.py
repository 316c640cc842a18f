"""Check ggml_abi.h against the ggml.h that llama-cpp-python installs."""

import re
import subprocess
from pathlib import Path

import llama_cpp
import pytest

from jev_gguf.llama.kernels import build, ops

INCLUDE_DIRECTORY = Path(llama_cpp.__file__).parents[1] / "include"
PREFIXES = {"Type": "GGML_TYPE", "Op": "GGML_OP", "UnaryOp": "GGML_UNARY_OP", "GluOp": "GGML_GLU_OP"}
FIELDS = ["type", "ne", "nb", "op", "op_params", "src", "data", "name", "extra", "padding"]


@pytest.mark.skipif(
    not build.is_supported_platform() or not (INCLUDE_DIRECTORY / "ggml.h").exists(), reason="needs ggml.h"
)
def test_abi_constants_and_offsets_match_ggml():
    enums = dict(
        re.findall(r"enum class (\w+) : int32_t {(.*?)}", (build.SOURCE_DIRECTORY / "ggml_abi.h").read_text(), re.S)
    )
    assert enums.keys() == PREFIXES.keys()
    assertions = ["sizeof(ggml::Tensor) == sizeof(ggml_tensor)"]
    assertions += [f"offsetof(ggml::Tensor, {field}) == offsetof(ggml_tensor, {field})" for field in FIELDS]
    assertions += [f"{number} == GGML_TYPE_{name.upper()}" for name, number in ops.TYPES.items()]
    for enum, body in enums.items():
        assertions += [f"int(ggml::{enum}::{name}) == {PREFIXES[enum]}_{name}" for name in re.findall(r"(\w+) =", body)]
    source = '#include "ggml.h"\n#include "ggml_abi.h"\n' + "".join(
        f"static_assert({assertion});\n" for assertion in assertions
    )
    command = [
        *build.get_compiler_command(),
        "-std=c++17",
        "-fsyntax-only",
        f"-I{INCLUDE_DIRECTORY}",
        f"-I{build.SOURCE_DIRECTORY}",
        "-xc++",
        "-",
    ]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
