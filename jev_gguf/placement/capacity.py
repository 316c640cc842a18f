"""The memory available to the planner, on the host and on each GPU."""

from collections.abc import Sequence

import psutil

from jev_gguf.common.cgroups import read_memory_limit
from jev_gguf.llama.placement import GpuDevice, Placement
from jev_gguf.placement.memory import MemoryEstimator

GIB = 2**30
MARGIN_BYTES = GIB  # left free on each GPU and the host, for the driver's context and pools, and for estimation error


def get_host_memory_bytes() -> int:
    """Return total RAM, capped by the cgroup limit. Using free RAM would give each startup a different context size."""
    installed_bytes, limit_bytes = psutil.virtual_memory().total, read_memory_limit()
    return installed_bytes if limit_bytes is None else min(installed_bytes, limit_bytes)


def compute_vram_budgets(gpus: Sequence[GpuDevice], vram_bytes: int | None) -> dict[str, int]:
    """Map GPU names to free bytes, largest first. `vram_bytes` replaces their total, and fills them in that order."""
    sorted_gpus = sorted(gpus, key=lambda gpu: -gpu.free_bytes)
    # MARGIN_BYTES already covers this process's driver context, so add it back to avoid counting it twice.
    free_vram = {gpu.name: gpu.free_bytes + gpu.context_bytes for gpu in sorted_gpus}
    if vram_bytes is not None:
        for name in free_vram:
            free_vram[name] = vram_bytes if name == sorted_gpus[-1].name else min(free_vram[name], vram_bytes)
            vram_bytes -= free_vram[name]
    return free_vram


def split_layers(estimator: MemoryEstimator, placement: Placement, free_vram: dict[str, int]) -> dict[str, int] | None:
    """Fill the GPUs in order and return each one's layer count, or None if the layers do not fit."""
    gpu_buffers = estimator.estimate_buffers(placement)[0]
    layer_sizes, layer_counts = estimator.estimate_gpu_layer_bytes(placement), dict[str, int]()
    for name, free_bytes in free_vram.items():
        projector_bytes = 0 if layer_counts else gpu_buffers.projector  # on the first GPU only
        remaining_bytes = free_bytes - MARGIN_BYTES - gpu_buffers.compute - projector_bytes
        layer_count = 0
        while layer_sizes and layer_sizes[0] <= remaining_bytes:
            remaining_bytes -= layer_sizes.pop(0)
            layer_count += 1
        if not layer_count:
            return None
        layer_counts[name] = layer_count
        if not layer_sizes:
            return layer_counts
    return None
