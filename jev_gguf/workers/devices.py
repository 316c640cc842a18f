"""Restricts a process to one GPU through environment variables, which llama.cpp reads once when it loads."""

import logging
import os
import re
from collections.abc import Mapping

from jev_gguf.errors import JevError

log = logging.getLogger(__name__)
CPU = "cpu"
_CUDA_VARIABLE, _VULKAN_VARIABLE = "CUDA_VISIBLE_DEVICES", "GGML_VK_VISIBLE_DEVICES"


def parse_devices(devices: str | None) -> list[str]:
    """Parse --devices into one entry per process: a GPU index or "cpu"."""
    if devices is None:
        return []
    entries = [entry.strip().lower() for entry in devices.split(",")]
    if not all(re.fullmatch(r"cpu|[0-9]+", entry) for entry in entries):
        raise JevError(f"invalid --devices {devices!r}; expected GPU indices or cpu, such as 1 or 0,1 or cpu,cpu")
    return [entry if entry == CPU else str(int(entry)) for entry in entries]


def build_device_environments(devices: list[str], environment: Mapping[str, str]) -> list[dict[str, str]]:
    """Return the environment variables that expose one GPU, or none, to each process.

    GPUs that `environment` already hides stay hidden.
    """
    gpus = [device for device in devices if device != CPU]
    cuda_ids = _map_visible_devices(gpus, _CUDA_VARIABLE, environment)
    vulkan_ids = _map_visible_devices(gpus, _VULKAN_VARIABLE, environment)
    # CUDA orders devices fastest first by default. PCI_BUS_ID matches nvidia-smi.
    order_variable = {"CUDA_DEVICE_ORDER": environment.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID")}
    return [
        {_CUDA_VARIABLE: "-1", _VULKAN_VARIABLE: ""}
        if device == CPU
        else {**order_variable, _CUDA_VARIABLE: cuda_ids[device], _VULKAN_VARIABLE: vulkan_ids[device]}
        for device in devices
    ]


def _map_visible_devices(gpus: list[str], variable: str, environment: Mapping[str, str]) -> dict[str, str]:
    """Map each GPU index to the value of `variable` that exposes only that GPU."""
    if variable not in environment:
        return {gpu: gpu for gpu in gpus}
    visible_ids = [entry for entry in re.split(r"[,\s]+", environment[variable]) if entry not in ("", "-1")]
    if set(gpus) <= set(visible_ids):
        return {gpu: gpu for gpu in gpus}
    if any(int(gpu) >= len(visible_ids) for gpu in gpus):
        raise JevError(
            f"--devices {','.join(gpus)} is outside {variable}={environment[variable]}; use those GPUs, or unset it"
        )
    # A cluster scheduler lists arbitrary GPU indices or UUIDs in `variable`, so treat `gpus` as indices into that list.
    device_ids = {gpu: visible_ids[int(gpu)] for gpu in gpus}
    log.info("%s is set, so --devices indexes into it: using %s.", variable, ", ".join(device_ids.values()))
    return device_ids


def set_visible_devices(devices: str | None) -> None:
    """Restrict this process to the single device in `devices`. Must be called before llama.cpp is imported."""
    if entries := parse_devices(devices):
        (variables,) = build_device_environments(entries, os.environ)
        os.environ.update(variables)
