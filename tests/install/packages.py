"""Mock wheels and a mock source distribution of llama-cpp-python and NVIDIA's packages."""

import io
import subprocess
import tarfile
import zipfile
from pathlib import Path

from jev_gguf.llama import builds
from jev_gguf.llama.kernels.build import get_compiler_command

RELEASE = builds.REQUIREMENT.partition("==")[2]
CUDART = "libcudart.so.12"
# A build backend that copies a wheel instead of compiling, and logs CMAKE_ARGS.
BUILD_BACKEND = """
import os, shutil
def build_wheel(directory, *_, **__):
    with open(os.environ["COMPILE_LOG"], "a") as log:
        print(os.environ["CMAKE_ARGS"], file=log)
    return os.path.basename(shutil.copy(os.environ["COMPILE_RESULT"], directory))
def prepare_metadata_for_build_wheel(directory, *_, **__):
    os.mkdir(info := f"{directory}/llama_cpp_python.dist-info")
    shutil.copy("PKG-INFO", f"{info}/METADATA")
    return os.path.basename(info)
"""


def format_metadata(name, version):
    return f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"


def write_wheel(directory, files, name="llama_cpp_python", version=RELEASE, requires=()):
    info = f"{name}-{version}.dist-info"
    files = files | {
        f"{info}/METADATA": format_metadata(name, version)
        + "".join(f"Requires-Dist: {requirement}\n" for requirement in requires),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-any\n",
    }
    directory.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path := directory / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        for file, content in files.items():
            archive.writestr(file, content)
        archive.writestr(f"{info}/RECORD", "".join(f"{file},,\n" for file in (*files, f"{info}/RECORD")))
    return path


def compile_stub_library(path, *flags, gpu_count=0, commit=builds.GGML_COMMIT, integrated_name=None):
    """Compile the stub library. If `integrated_name` is set, its GPUs are integrated GPUs with that name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    macros = f'-DVERSION="{builds.GGML_VERSION}"', f'-DCOMMIT="{commit}"', f"-DGPU_COUNT={gpu_count}"
    macros += f"-DGPU_TYPE={2 if integrated_name else 1}", f'-DGPU_NAME="{integrated_name or "Stub GPU"}"'
    source = "-xc", Path(__file__).with_name("llama_stub.c"), "-xnone"
    subprocess.run([*get_compiler_command(), "-shared", "-fPIC", *macros, *source, *flags, "-o", path], check=True)
    return path


def write_stub_wheel(
    directory, *flags, backend="cpu", release=RELEASE, missing_library=None, binding="", requires=(), **stub_options
):
    """`missing_library` names a shared library that the wheel links against but does not contain."""
    if missing_library:
        library_path = compile_stub_library(directory / "built" / missing_library, f"-Wl,-soname,{missing_library}")
        flags = (*flags, "-Wl,--no-as-needed,-rpath,$ORIGIN", library_path)
    content = compile_stub_library(directory / "built" / "stub.so", *flags, **stub_options).read_bytes()
    files = {f"llama_cpp/lib/lib{name}.so": content for name in ("llama", "mtmd", f"ggml-{backend}")}
    files |= {"llama_cpp/__init__.py": f'__version__ = "{release}"\n', "llama_cpp/mtmd_cpp.py": binding}
    return write_wheel(directory, files, requires=requires)


def repack_installed_wheel(directory):
    """Repack the installed llama-cpp-python as a wheel."""
    package = builds.find_llama_cpp_directory()
    paths = [*package.glob("*.py"), *package.glob("lib/*"), *package.parent.glob("llama_cpp_python.libs/*")]
    return write_wheel(directory, {path.relative_to(package.parent).as_posix(): path.read_bytes() for path in paths})


def write_source_distribution(directory):
    files = {
        "PKG-INFO": format_metadata("llama_cpp_python", RELEASE),
        "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
        "backend.py": BUILD_BACKEND,
    }
    directory.mkdir(parents=True)
    with tarfile.open(directory / f"llama_cpp_python-{RELEASE}.tar.gz", "w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(f"llama_cpp_python-{RELEASE}/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
