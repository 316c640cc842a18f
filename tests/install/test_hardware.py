"""Selection of prebuilt wheels, CMake arguments and CUDA toolkit for each kind of hardware."""

import platform
import shutil

import pytest

from jev_gguf.install import cuda, prebuilt, source
from jev_gguf.install.pip import SetupError
from jev_gguf.llama import builds, devices
from tests.install.packages import write_wheel

VULKANINFO = """
GPU0:
\tdeviceType         = PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU
\tdeviceName         = Intel(R) UHD Graphics 770
GPU1:
\tdeviceType         = PHYSICAL_DEVICE_TYPE_{}
\tdeviceName         = Second
"""


@pytest.fixture(autouse=True)
def machine_without_gpu(mock_program, tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(builds, "_DRM_SYSFS_DIRECTORY", tmp_path)
    monkeypatch.setattr(builds, "_DRM_DEVICE_DIRECTORY", tmp_path / "dri")


def select_builds():
    backend = next((backend for _, backend in builds.detect_gpus()), None)
    return [variant.name for variant in prebuilt.list_variants(backend)], source.get_cmake_arguments(backend)


@pytest.mark.parametrize(
    ("driver", "capabilities", "wheels", "architectures"),
    [
        ("580.65.06", ["8.6"], ["cu130", "cu124", "cu118"], "86-real"),
        ("581.29", ["12.0"], ["cu130", "cu124"], "120-real"),
        ("580.65.06", ["8.9", "6.1", "8.9"], ["cu124", "cu118"], "61-real;89-real"),
        ("535.183.01", ["9.0"], ["cu121"], "90-real"),
        ("525.60.13", ["7.5"], ["cu118"], "75-real"),
        ("550.54.14", ["5.2"], [], "52-real"),
    ],
)
def test_cuda_builds_match_driver_and_all_gpus(mock_nvidia, driver, capabilities, wheels, architectures):
    mock_nvidia(driver, *capabilities)
    assert select_builds() == (wheels, ["-DGGML_CUDA=on", f"-DCMAKE_CUDA_ARCHITECTURES={architectures}"])


@pytest.mark.parametrize(
    ("processor", "expected"), [("arm64", (["metal"], ["-DGGML_METAL=on"])), ("x86_64", (["cpu"], []))]
)
def test_metal_is_selected_only_on_apple_silicon(monkeypatch, processor, expected):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: processor)
    assert select_builds() == expected


@pytest.mark.parametrize(("device_type", "expected"), [("DISCRETE_GPU", "vulkan"), ("CPU", "cpu")])
def test_vulkan_is_selected_for_discrete_gpu(mock_program, device_type, expected):
    mock_program("vulkaninfo", f"echo '{VULKANINFO.format(device_type)}'")
    assert select_builds()[0] == [expected]


def add_drm_device(directory, vendor, device="0x744c", drm_node="card0"):
    (directory / drm_node / "device").mkdir(parents=True)
    (directory / drm_node / "device/vendor").write_text(f"{vendor}\n")
    (directory / drm_node / "device/device").write_text(f"{device}\n")


def test_vulkan_is_selected_for_amd_only_if_dri_device_exists(tmp_path):
    add_drm_device(tmp_path, "0x1002")
    assert select_builds() == (["cpu"], [])
    (tmp_path / "dri").mkdir()
    assert select_builds() == (["vulkan"], ["-DGGML_VULKAN=on"])


@pytest.mark.parametrize("device", ["0x164e", "0x13c0"])
def test_ryzen_display_gpu_counts_only_if_explicitly_selected(tmp_path, monkeypatch, device):
    add_drm_device(tmp_path, "0x1002", device)
    (tmp_path / "dri").mkdir()
    assert select_builds() == (["cpu"], [])
    assert "display GPU. To use it, set GGML_VK_VISIBLE_DEVICES=0" in builds.explain_missing_gpu()
    with monkeypatch.context() as patch:
        patch.setenv("GGML_VK_VISIBLE_DEVICES", "0")
        assert select_builds()[0] == ["vulkan"]
    add_drm_device(tmp_path, "0x1002", drm_node="card1")
    assert builds.detect_gpus() == [("an AMD GPU", "Vulkan")]


def test_vulkan_build_uses_display_gpu_only_if_explicitly_selected(monkeypatch):
    ggml = {
        "ggml_backend_dev_count": lambda: 1,
        "ggml_backend_dev_get": lambda index: "display",
        "ggml_backend_dev_type": lambda device: 2,
        "ggml_backend_dev_description": lambda device: b"AMD Radeon Graphics (RADV RAPHAEL_MENDOCINO)",
        "ggml_backend_dev_backend_reg": lambda device: None,
        "ggml_backend_reg_name": lambda registry: b"Vulkan",
    }
    devices.backend.init_backend()
    monkeypatch.setattr(devices.backend, "bind_ggml_function", lambda name, *types: ggml[name])
    assert devices._list_usable_devices() == []
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")
    assert devices._list_usable_devices() == ["display"]


def test_wsl_nvidia_smi_is_found_outside_path(mock_nvidia, tmp_path, monkeypatch):
    mock_nvidia("581.29", "8.9")
    monkeypatch.setattr(builds, "_WSL_NVIDIA_SMI", shutil.which("nvidia-smi"))
    monkeypatch.setattr(builds, "find_llama_cpp_directory", lambda: None)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert builds.is_gpu_expected()
    assert select_builds()[0][0] == "cu130"


def test_missing_nvidia_driver_is_reported(tmp_path):
    add_drm_device(tmp_path, "0x10de")
    (tmp_path / "dri").mkdir()
    with pytest.raises(SetupError, match="install NVIDIA's driver"):
        select_builds()


def test_cuda_build_without_driver_suggests_driver_install(tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    monkeypatch.setattr(builds, "find_llama_cpp_directory", lambda: tmp_path)
    monkeypatch.setattr(builds.shutil, "which", lambda _: None)
    assert not builds.is_gpu_expected()
    (tmp_path / "lib/libggml-cuda.so").touch()
    assert builds.is_gpu_expected()
    assert "built for CUDA, but no GPU was detected. Install or repair the GPU driver" in builds.explain_missing_gpu()


@pytest.mark.parametrize(
    ("arguments", "expects_cuda"),
    [
        (["-DGGML_CUDA=on"], True),
        (["-D", "GGML_CUDA:BOOL=ON"], True),
        (["-DGGML_CUDA=on", "-DGGML_CUDA=OFF"], False),
        (["-DGGML_CUDA_GRAPHS=on"], False),
    ],
)
def test_cmake_arguments_are_parsed_like_cmake(mock_program, arguments, expects_cuda):
    mock_program("nvcc", "echo 'Cuda compilation tools, release 12.6, V12.6.85'")
    toolkit = source.find_required_toolkit(arguments)
    assert (toolkit and toolkit.version) == ("12.6" if expects_cuda else None)


@pytest.mark.parametrize(
    ("driver", "capability", "message"),
    [(550, 86, "needs driver 580, not 550"), (580, 61, "no longer supports this GPU")],
)
def test_pypi_nvcc_is_used_if_compatible_and_none_is_installed(tmp_path, monkeypatch, driver, capability, message):
    monkeypatch.setattr(cuda.shutil, "which", lambda _: None)
    toolkit = cuda.find_toolkit()
    assert cuda.select_compatible_toolkit(toolkit, cuda.Driver(580, (75, 86)), tmp_path) == toolkit
    with pytest.raises(SetupError, match=f"no nvcc was found.* {message}"):
        cuda.select_compatible_toolkit(toolkit, cuda.Driver(driver, (capability, 89)), tmp_path)


@pytest.mark.parametrize(("glibc", "version"), [("2.9", "13.0"), ("2.41", "13.0"), ("2.42", "13.2"), ("2.43", "13.2")])
def test_pypi_nvcc_version_matches_glibc(monkeypatch, glibc, version):
    monkeypatch.setattr(cuda.shutil, "which", lambda _: None)
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", glibc))
    assert cuda.find_toolkit() == cuda.Toolkit(None, version)


@pytest.mark.parametrize(
    ("old_version", "sufficient_version", "capabilities"),
    [("12.0", "12.8", (120,)), ("11.5", "11.8", (89,)), ("12.6", "12.8", (86, 120)), ("12.8", "12.10", (121,))],
)
def test_pypi_nvcc_replaces_nvcc_too_old_for_gpu(
    mock_program, tmp_path, monkeypatch, old_version, sufficient_version, capabilities
):
    def select_toolkit(version, driver=580):
        mock_program("nvcc", f"echo 'release {version},'")
        return cuda.select_compatible_toolkit(cuda.find_toolkit(), cuda.Driver(driver, capabilities), tmp_path)

    assert select_toolkit(sufficient_version).version == sufficient_version
    assert select_toolkit(old_version).nvcc is None
    with pytest.raises(SetupError, match=f"is CUDA {old_version}, which is older than the 1"):
        select_toolkit(old_version, driver=570)  # too old for PyPI's
    monkeypatch.setenv("CUDACXX", "nvcc")
    with pytest.raises(SetupError, match="install a newer toolkit"):
        select_toolkit(old_version)


def test_pypi_nvcc_replaces_nvcc_that_cannot_compile(mock_program, tmp_path, monkeypatch, capsys):
    failure_script = "echo 'mathcalls.h(206): error: exception specification is incompatible' >&2; exit 2"
    mock_program(
        "nvcc", f"case $* in --version) echo 'release 13.0,';; *'-ccbin g++-13'*) ;; *) {failure_script};; esac"
    )
    installed_toolkit, driver = cuda.find_toolkit(), cuda.Driver(580, (86,))
    assert cuda.select_compatible_toolkit(installed_toolkit, driver, tmp_path).nvcc is None
    assert "cannot compile an empty file (exception specification is incompatible)." in capsys.readouterr().out
    monkeypatch.setenv("CUDAHOSTCXX", "g++-13")
    assert cuda.select_compatible_toolkit(installed_toolkit, driver, tmp_path) == installed_toolkit


def test_missing_toolkit_components_are_fetched_before_compile(mock_program, tmp_path, monkeypatch):
    files = ["include/cublas_v2.h", "include/nvml.h", "lib/libcublas.so.12", "lib/libcublasLt.so.12"]
    write_wheel(tmp_path / "pypi", {f"nvidia/{file}": "" for file in files}, "cuda_toolkit", "12.6.3")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "pypi"))
    mock_program("nvcc", "[ $1 = --version ] && echo 'release 12.6,' && exit; cat $2 >&2; exit 1")
    nvidia = tmp_path / "toolkit/nvidia"
    assert cuda.prepare_toolkit(cuda.find_toolkit(), tmp_path)[1:] == [
        f"-DJEV_CUDA_INCLUDES={nvidia}/include",
        f"-DCUDA_cublas_LIBRARY={nvidia}/lib/libcublas.so.12",
        f"-DCUDA_cublasLt_LIBRARY={nvidia}/lib/libcublasLt.so.12",
    ]


@pytest.mark.parametrize(("value", "expected"), [("off", None), (" OFF", None), ("http://mirror/", "http://mirror")])
def test_index_url_is_read_from_environment(monkeypatch, value, expected):
    monkeypatch.setenv("JEV_ENGINE_INDEX", value)
    assert prebuilt.get_index_url() == expected


def test_index_url_rejects_non_url(monkeypatch):
    monkeypatch.setenv("JEV_ENGINE_INDEX", "mirror/whl")
    with pytest.raises(SetupError, match="must be a URL or `off`"):
        prebuilt.get_index_url()
