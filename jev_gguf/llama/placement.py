"""A model's device placement and context sizes: the output of placement/planner.py, and the loader's input."""

from dataclasses import dataclass, field

from jev_gguf.engine.continuations import MAX_TRIE_NODES
from jev_gguf.settings import KvCache, Policy

MAX_SEQUENCES = 256  # LLAMA_MAX_SEQ


@dataclass(frozen=True)
class GpuDevice:
    name: str
    description: str
    free_bytes: int
    total_bytes: int
    context_bytes: int = 0  # used by this process's driver context when `free_bytes` was read


@dataclass(frozen=True, kw_only=True)
class Placement:
    gpu_layers: int  # llama.cpp's n_gpu_layers; 0 means CPU only
    total_layers: int  # as llama.cpp counts them, including the output layer
    tensor_split: dict[str, int] = field(default_factory=dict)  # GPU name -> proportion of the layers, in layer order
    n_ctx: int  # cells in the unified KV cache, which all sequences share
    n_sequences: int  # each needs a recurrent state on a hybrid model; the serial policy uses one
    n_batch: int  # maximum tokens per llama_decode, and per micro-batch
    policy: Policy
    projector_on_gpu: bool  # the vision encoder (mmproj) runs on the first GPU
    cpu_experts: bool  # MoE expert tensors stay in host memory
    label_head: bool  # the LM head stays in host memory, and only its rows for the answer tokens are read
    kv_cache: KvCache = "f16"
    num_vision_encoders: int = 1  # with two, the host builds one image's graph while another image is encoded
    pinned: bool = False  # host weights are read into the driver's pinned memory instead of being memory-mapped
    custom_kernels: bool = False  # ops on the CPU use this project's kernels
    scratch_sequences: int = MAX_TRIE_NODES - 1  # for the branches of continuation tries; a recurrent model gets none
    sliding_window: int = 0  # the window in tokens, if a sliding-window layer's cache may be smaller than the context

    @property
    def n_seq_max(self) -> int:
        """`n_sequences` plus as many scratch sequences as llama.cpp allows."""
        return max(self.n_sequences, min(self.n_sequences + self.scratch_sequences, self.n_batch, MAX_SEQUENCES))

    @property
    def swa_cache_cells(self) -> int:
        """The sliding-window cache size, by llama.cpp's formula.

        It is `n_ctx` if there is no scratch sequence, because `drop_stale_cells` needs one.
        """
        if not self.sliding_window or self.n_seq_max == self.n_sequences:
            return self.n_ctx
        return min(self.n_ctx, self.n_seq_max * self.sliding_window + self.n_batch)

    @property
    def max_outputs(self) -> int:
        """The maximum number of rows of logits in one forward pass."""
        return max(self.n_sequences, MAX_TRIE_NODES)

    @property
    def streams_weights(self) -> bool:
        """Whether some layers' weights stay in host memory and are uploaded in every forward pass."""
        return self.gpu_layers > 0 and (self.cpu_experts or self.gpu_layers < self.total_layers)

    @property
    def flash_attention(self) -> bool:
        """Whether to enable flash attention.

        llama.cpp's rounds differently for different chunk boundaries, so the bit-reproducible serial policy enables it
        only with the custom CPU kernel.
        """
        return self.policy == "batched" or (self.custom_kernels and not self.gpu_layers)
