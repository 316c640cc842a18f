"""The engine's resource limits and the model's capabilities."""

from dataclasses import dataclass

from jev_gguf.settings import Policy


@dataclass(frozen=True, kw_only=True)
class EngineLimits:
    policy: Policy  # "serial" minimizes tokens and is bit-reproducible; "batched" also weighs passes and snapshots
    max_sequences: int
    kv_capacity: int  # KV cache size in cells
    max_batch_tokens: int  # per forward pass
    min_batch_tokens: int = 0  # `TokenBudget` does not go below this to shorten a step
    needs_equal_lengths: bool = False  # a hybrid model needs one forward pass per distinct sequence length
    supports_seq_rm: bool = False  # a sequence can be truncated to an earlier position; false for recurrent state
    supports_mixed_batch: bool = False  # text and causal images can share a chunk and a batch
    max_trie_branches: int = 1  # per continuation trie

    @property
    def batched(self) -> bool:
        return self.policy == "batched"
