"""End-to-end tests of setup, with real pip, an empty virtual environment, and both package indexes on loopback."""

import os
import shlex
import subprocess
import sys
import sysconfig
import threading
import time
import venv
from dataclasses import dataclass, field
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path

import pytest

from jev_gguf.install.source import CMAKE_INCLUDE_PATH
from jev_gguf.install.wheels import CandidateWheel
from jev_gguf.llama import builds
from jev_gguf.llama.kernels.dispatch import choose_kernels
from tests.helpers import REPOSITORY_ROOT, find_free_port
from tests.install import packages
from tests.install.packages import CUDART, write_stub_wheel

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stub builds are Linux shared libraries")


@dataclass
class Machine:
    directory: Path
    environment: dict[str, str]
    requests: list[str] = field(default_factory=list)
    error_statuses: dict[str, int] = field(default_factory=dict)  # URL path prefix -> HTTP status to return
    stall_s: float = 0  # delay in the middle of each wheel download

    @property
    def site_directory(self):
        return next(self.directory.glob("env/lib/*/site-packages"))

    def get_wheel_directory(self, variant):
        return self.directory / "whl" / variant / "llama-cpp-python"

    def read_compile_log(self):
        log = self.directory / "compile.log"
        return [shlex.split(line) for line in log.read_text().splitlines()] if log.exists() else []

    def set_compile_result(self, **stub_options):
        self.environment["COMPILE_RESULT"] = str(write_stub_wheel(self.directory / "result", **stub_options))

    def run(self, *arguments, expected_status=0, **variables):
        """Run `python -m ARGUMENTS`, or by default the installer, and return its output."""
        command = [self.directory / "env/bin/python", "-m", *(arguments or ["jev_gguf.install"])]
        result = subprocess.run(
            command, cwd=REPOSITORY_ROOT, env=self.environment | variables, capture_output=True, text=True
        )
        assert result.returncode == expected_status, result.stdout + result.stderr
        return result.stdout + result.stderr


@pytest.fixture
def machine(tmp_path, mock_program):
    """A virtual environment with only pip."""
    if not (pip := find_spec("pip")):
        pytest.skip("pip is not installed")
    venv.create(tmp_path / "env", symlinks=True)
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/pip").symlink_to(Path(pip.origin).parent)
    packages.write_source_distribution(tmp_path / "pypi/llama-cpp-python")
    machine = Machine(tmp_path, {})

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            machine.requests.append(self.path)

        def do_GET(self):
            for path_prefix, status in machine.error_statuses.items():
                if self.path.startswith(path_prefix):
                    return self.send_error(status)
            return super().do_GET()

        def copyfile(self, source, target):
            if self.path.endswith(".whl"):
                target.write(source.read(100))
                time.sleep(machine.stall_s)
            super().copyfile(source, target)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        machine.environment = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")} | {
            "JEV_ENGINE_INDEX": f"{url}/whl",
            "PIP_INDEX_URL": f"{url}/pypi",
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_CACHE_DIR": str(tmp_path / "cache"),
            "PYTHONPATH": str(tmp_path / "tools"),
            "COMPILE_LOG": str(tmp_path / "compile.log"),
            "COMPUTE_LOG": str(tmp_path / "compute.log"),
            "no_proxy": "127.0.0.1",
        }
        yield machine
        server.shutdown()


@pytest.mark.parametrize(
    ("flags", "stub_options", "expected_error"),
    [
        ([], {"commit": "unknown"}, ""),
        ([], {"commit": "0123abc"}, "contains a different llama.cpp (ggml 1.0.0 at 0123abc"),
        ([], {"release": "0.3.2"}, "is release 0.3.2"),
        ([], {"missing_library": "libabsent.so.1"}, "does not load (libabsent.so.1: cannot open"),
        ([], {"binding": "raise AttributeError('undefined symbol')"}, "does not load (undefined symbol)"),
        (["-DCRASH"], {}, "crashes (Illegal instruction)"),
    ],
)
def test_probe_reports_error(tmp_path, flags, stub_options, expected_error):
    probe_result = CandidateWheel(write_stub_wheel(tmp_path, *flags, **stub_options), None, tmp_path).probe()
    assert probe_result.error.startswith(expected_error)
    assert bool(probe_result.error) == bool(expected_error)


@pytest.mark.skipif(bool(builds.detect_gpu_backend()), reason="needs a CPU-only build")
@pytest.mark.slow
def test_doctor_replaces_broken_build_with_prebuilt_wheel_that_runs_custom_kernels(machine):
    packages.repack_installed_wheel(machine.get_wheel_directory("cpu"))
    (machine.site_directory / "llama_cpp").mkdir()
    (machine.site_directory / "llama_cpp/__init__.py").write_text(
        f'__version__ = "{packages.RELEASE}"\nraise OSError("missing library")'
    )
    (machine.site_directory / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    output = machine.run("jev_gguf", "doctor", "--fix", CUDA_VISIBLE_DEVICES="")
    assert "The installed llama.cpp build does not load" in output
    assert "llama.cpp is ready, for the CPU." in output
    assert f"  {choose_kernels()}\n" in output
    assert (machine.site_directory / "llama_cpp/lib/libllama.so").exists()
    assert machine.read_compile_log() == []


@pytest.mark.slow
def test_setup_installs_first_cuda_wheel_that_detects_gpu_with_runtime(machine, mock_nvidia):
    mock_nvidia("580.65.06", "8.6")
    write_stub_wheel(machine.get_wheel_directory("cu130"), backend="cuda")
    write_stub_wheel(machine.get_wheel_directory("cu124"), backend="cuda", gpu_count=1, missing_library=CUDART)
    runtime = {f"nvidia/lib/{CUDART}": (machine.get_wheel_directory("cu124") / "built" / CUDART).read_bytes()}
    packages.write_wheel(machine.directory / "pypi/cuda-toolkit", runtime, "cuda_toolkit", "12.4.1")

    output = machine.run()
    assert "Skipping the cu130 wheel: it detects no GPU" in output
    assert "llama.cpp is ready, and detects Stub GPU." in output
    assert not list(machine.site_directory.glob("*/direct_url.json"))
    assert not (machine.directory / "compute.log").exists()  # no warm-up: the wheel has native code for this GPU

    machine.requests.clear()
    assert "detects Stub GPU" in machine.run(CUDA_VISIBLE_DEVICES="7")
    assert (machine.requests, machine.read_compile_log()) == ([], [])

    machine.run("pip", "uninstall", "--yes", "llama-cpp-python")
    assert list(machine.site_directory.iterdir()) == []


@pytest.mark.slow
def test_setup_compiles_without_index_and_warns_if_gpu_is_undetected(machine, mock_nvidia, mock_program):
    mock_nvidia("580.65.06", "8.6")
    mock_program("nvcc", "echo 'release 13.0,'")
    machine.set_compile_result(backend="cuda")
    output = machine.run(JEV_ENGINE_INDEX=f"http://127.0.0.1:{find_free_port()}")
    assert "Skipping the cu130 wheel: the index cannot be reached" in output
    assert "cu124" not in output
    assert "THE GPU IS NOT USED" in output
    assert "this CUDA build does not detect it" in output
    [arguments] = machine.read_compile_log()
    assert arguments[0] == f"-DCMAKE_PROJECT_INCLUDE={CMAKE_INCLUDE_PATH}"
    assert arguments[-2:] == ["-DGGML_CUDA=on", "-DCMAKE_CUDA_ARCHITECTURES=86-real"]


@pytest.mark.slow
def test_setup_falls_back_to_cpu_with_warning(machine, mock_nvidia):
    mock_nvidia("535.183.01", "9.0")
    packages.write_wheel(machine.directory / "pypi/dependency", {"dependency.py": ""}, "dependency", "1")
    requirements = ["dependency>=1", "absent; extra == 'test'"]
    write_stub_wheel(machine.get_wheel_directory("cpu"), binding="import dependency", requires=requirements)
    output = machine.run(CUDACXX="absent-nvcc")
    assert "Skipping the cu121 wheel: the index has no wheel" in output
    assert "No CUDA build of llama.cpp is available: absent-nvcc was not found" in output
    assert "THE GPU IS NOT USED" in output.splitlines()[-1]
    assert (machine.site_directory / "llama_cpp/lib/libggml-cpu.so").exists()


@pytest.mark.slow
def test_wheel_download_tolerates_stall(machine):
    write_stub_wheel(machine.get_wheel_directory("cpu"))
    machine.stall_s = 6
    assert "llama.cpp is ready, for the CPU." in machine.run(CUDA_VISIBLE_DEVICES="")
    assert sum(path.endswith(".whl") for path in machine.requests) == 1


@pytest.mark.slow
def test_setup_reports_index_http_status(machine, mock_nvidia):
    mock_nvidia("580.65.06", "8.6")
    machine.error_statuses = {"/whl/cu130": 429, "/whl/cu124": 503}
    write_stub_wheel(machine.get_wheel_directory("cu118"), backend="cuda", gpu_count=1)
    output = machine.run()
    assert "Skipping the cu130 wheel: the index returned HTTP 429" in output
    assert "Skipping the cu124 wheel: the index returned HTTP 503" in output
    assert "detects Stub GPU" in output


@pytest.mark.slow
@pytest.mark.parametrize(("integrated_name", "library"), [(None, "vulkan"), ("Intel(R) UHD Graphics", "cpu")])
def test_setup_prefers_vulkan_over_cpu_for_discrete_gpu(machine, mock_nvidia, integrated_name, library):
    mock_nvidia("535.183.01", "9.0")
    write_stub_wheel(machine.get_wheel_directory("cu121"), "-DCRASH", backend="cuda", gpu_count=1)
    write_stub_wheel(
        machine.get_wheel_directory("vulkan"), backend="vulkan", gpu_count=1, integrated_name=integrated_name
    )
    write_stub_wheel(machine.get_wheel_directory("cpu"))
    output = machine.run(CUDACXX="absent-nvcc")
    assert "Skipping the cu121 wheel: it crashes (Illegal instruction)" in output
    assert ("THE GPU IS NOT USED" in output) == (library == "cpu")
    assert [path.name for path in machine.site_directory.glob("llama_cpp/lib/libggml-*")] == [f"libggml-{library}.so"]


@pytest.mark.slow
@pytest.mark.parametrize("should_fail", [False, True])
def test_setup_warms_up_kernels_on_ptx_only_gpu(machine, mock_nvidia, should_fail):
    mock_nvidia("581.29", "12.0")
    write_stub_wheel(machine.get_wheel_directory("cu130"), backend="cuda", gpu_count=1)
    log = machine.directory / ("absent/compute.log" if should_fail else "compute.log")
    output = machine.run(COMPUTE_LOG=str(log))
    assert "The driver must compile llama.cpp's kernels" in output
    assert ("the first request will be slow" in output) == should_fail
    assert "llama.cpp is ready, and detects Stub GPU." in output
    assert should_fail or log.read_text() == "2\n"  # the CPU is device 1


def test_warm_up_graph_is_computed_by_ggml():
    code = (
        "from jev_gguf.install import probe, warm_up; from jev_gguf.llama import builds\n"
        "libraries = probe.NativeLibraries(builds.find_llama_cpp_directory())\n"
        "libraries.call('llama_backend_init', None)\n"
        "[cpu] = libraries.list_devices(0); warm_up.run_kernels(libraries, cpu)"
    )
    child = subprocess.run([sys.executable, "-c", code], cwd=REPOSITORY_ROOT, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr


@pytest.mark.parametrize(
    ("name", "is_counted"),
    [
        ("AMD Ryzen 7 9800X3D 8-Core Processor (RADV RAPHAEL_MENDOCINO)", False),
        ("AMD Radeon Graphics (RADV GFX1036)", False),
        ("Radeon 8060S Graphics (RADV GFX1151)", True),
    ],
)
def test_probe_counts_display_gpu_only_if_explicitly_selected(tmp_path, monkeypatch, name, is_counted):
    candidate = CandidateWheel(write_stub_wheel(tmp_path, gpu_count=1, integrated_name=name), None, tmp_path)
    monkeypatch.delenv("GGML_VK_VISIBLE_DEVICES", raising=False)
    assert candidate.probe().gpu_names == ((name,) if is_counted else ())
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")
    assert candidate.probe().gpu_names == (name,)


@pytest.mark.slow
def test_cmake_args_override_hardware_and_compile_once(machine, mock_nvidia):
    mock_nvidia("580.65.06", "8.6")
    machine.set_compile_result(backend="vulkan", gpu_count=1)
    variables = {"CMAKE_ARGS": "-DGGML_VULKAN=on '-DCMAKE_PREFIX_PATH=/my sdk'"}
    assert "detects Stub GPU" in machine.run(**variables)
    assert "compil" not in machine.run(**variables).lower()
    assert [line[1:] for line in machine.read_compile_log()] == [["-DGGML_VULKAN=on", "-DCMAKE_PREFIX_PATH=/my sdk"]]
    assert not any(path.startswith("/whl") for path in machine.requests)

    output = machine.run(CMAKE_ARGS="-DOTHER=on", COMPILE_RESULT="absent", expected_status=1)
    assert "Error: the compile failed" in output
    assert (machine.site_directory / "llama_cpp/lib/libggml-vulkan.so").exists()

    next(machine.site_directory.glob("*.dist-info/CMAKE_ARGS")).unlink()
    assert "Reusing the previously compiled" in machine.run(**variables)
    assert len(machine.read_compile_log()) == 2
