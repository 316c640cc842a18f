"""Log-probabilities of continuations of a prompt, such as the option names of a multiple-choice question.

Continuations share their common prefixes in a trie, and a continuation's last token is scored but never evaluated. So
"card lost", "card payment fee" and "refund" need three nodes, and the root is the prompt's last token:

    Answer: -+- card -+- (lost)
             |        +- payment - (fee)
             +- (refund)

The trie ends the prompt and is always one chunk, so its logits do not depend on the prefix cache. Continuations that
do not fit in one trie go into additional prompts, which share all tokens before the trie.
"""

import dataclasses
import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from jev_gguf.engine.limits import EngineLimits
from jev_gguf.engine.prompt import ContinuationTrie, Prompt, PromptOutput, TrieNode

# Each node needs one row of logits. At 32 rows or more, llama.cpp would offload a host-memory LM head to the GPU.
MAX_TRIE_NODES = 31
# A node's text in the trie's digest. The digest determines the order in which tries are batched, so do not change it.
_NODE_DIGEST_FORMAT = "ReplyCell(token={}, depth={}, branches={}, wanted={})"

type Continuation = tuple[int, ...]


class Continuations:
    """Builds the `prompts` that score `continuations` of `prompt`. Submit them and pass the outputs to `get_log_probs`.

    `num_tokens` counts the tokens added to `prompt`, which must end in text and fit in the context with its longest
    continuation. No continuation may be empty.
    """

    def __init__(self, prompt: Prompt, continuations: Sequence[Sequence[int]], limits: EngineLimits) -> None:
        self._continuations = [tuple(map(int, continuation)) for continuation in continuations]
        # Single-token continuations all come from one row of logits, so the rest of that row need not be computed.
        normalized = len(self._continuations) == 1 or any(len(continuation) > 1 for continuation in self._continuations)
        if len(prompt.suffix):
            prefix, suffix, last_token_id = prompt.prefix, prompt.suffix[:-1], int(prompt.suffix[-1])
        else:
            prefix, suffix, last_token_id = prompt.prefix[:-1], prompt.suffix, int(prompt.prefix[-1])
        max_nodes = min(MAX_TRIE_NODES, limits.kv_capacity - len(prompt) + 1)

        builders = [_TrieBuilder(last_token_id)]
        for continuation in sorted(set(self._continuations)):  # makes the logits independent of the input order
            if not builders[-1].has_capacity(continuation, max_nodes, limits.max_trie_branches):
                builders.append(_TrieBuilder(last_token_id))
            builders[-1].add(continuation)

        tries = [builder.build(normalized=normalized) for builder in builders]
        self.prompts = [
            dataclasses.replace(prompt, prefix=prefix, suffix=np.append(suffix, trie.token_ids), continuations=trie)
            for trie in tries
        ]
        self.num_tokens = sum(trie.size for trie in tries) - 1
        # continuation -> (index in `prompts`, indices of its tokens in that prompt's output logits)
        self._logit_locations = {
            continuation: (index, logit_indices)
            for index, builder in enumerate(builders)
            for continuation, logit_indices in builder.get_logit_indices()
        }

    def get_log_probs(self, outputs: Sequence[PromptOutput]) -> list[NDArray[np.float64]]:
        """Return the per-token log-probabilities of each continuation.

        If there are several continuations and each is a single token, all values are offset by the same constant.
        """
        locations = (self._logit_locations[continuation] for continuation in self._continuations)
        return [
            outputs[prompt_index].logits[logit_indices].astype(np.float64) for prompt_index, logit_indices in locations
        ]


class _TrieBuilder:
    """Builds one `ContinuationTrie`. Add continuations in sorted order: each shares nodes only with the last branch."""

    def __init__(self, last_token_id: int) -> None:
        self._nodes = [TrieNode(last_token_id, depth=0, branch_ids=[0], target_token_ids=[])]
        self._last_branch = [0]  # node indices, starting at the root
        self._num_branches = 1
        self._paths: dict[Continuation, list[int]] = {}  # continuation -> index of the node that predicts each token

    def has_capacity(self, continuation: Continuation, max_nodes: int, max_branches: int) -> bool:
        """Return whether `continuation` can be added within the limits. An empty trie accepts one of any length."""
        num_shared = self._count_shared_nodes(continuation)
        num_nodes = len(self._nodes) + len(continuation) - num_shared
        num_branches = self._num_branches + self._needs_new_branch(continuation, num_shared)
        return not self._paths or (num_nodes <= max_nodes and num_branches <= max_branches)

    def add(self, continuation: Continuation) -> None:
        num_shared = self._count_shared_nodes(continuation)
        if self._needs_new_branch(continuation, num_shared):
            del self._last_branch[num_shared:]
            for index in self._last_branch:
                self._nodes[index].branch_ids.append(self._num_branches)
            self._num_branches += 1
        for depth in range(num_shared, len(continuation)):
            self._last_branch.append(len(self._nodes))
            self._nodes.append(
                TrieNode(continuation[depth - 1], depth, branch_ids=[self._num_branches - 1], target_token_ids=[])
            )
        self._paths[continuation] = self._last_branch[: len(continuation)]
        for index, token_id in zip(self._paths[continuation], continuation, strict=True):
            if token_id not in self._nodes[index].target_token_ids:
                self._nodes[index].target_token_ids.append(token_id)

    def build(self, *, normalized: bool) -> ContinuationTrie:
        nodes_text = ", ".join(_NODE_DIGEST_FORMAT.format(*node) for node in self._nodes)
        digest = hashlib.sha256(f"([{nodes_text}], {normalized})".encode()).digest()
        return ContinuationTrie(digest, tuple(self._nodes), self._num_branches, normalized)

    def get_logit_indices(self) -> list[tuple[Continuation, list[int]]]:
        """Return each continuation with the indices of its tokens in the trie's output logits."""
        targets = [(index, token_id) for index, node in enumerate(self._nodes) for token_id in node.target_token_ids]
        logit_index_by_target = {pair: logit_index for logit_index, pair in enumerate(targets)}
        return [
            (continuation, [logit_index_by_target[pair] for pair in zip(path, continuation, strict=True)])
            for continuation, path in self._paths.items()
        ]

    def _count_shared_nodes(self, continuation: Continuation) -> int:
        """Count the nodes of the last branch that `continuation` shares, including the root."""
        count = 1
        for index, token_id in zip(self._last_branch[1:], continuation[:-1], strict=False):
            if self._nodes[index].token_id != token_id:
                break
            count += 1
        return count

    def _needs_new_branch(self, continuation: Continuation, num_shared: int) -> bool:
        return num_shared < len(continuation) and num_shared < len(self._last_branch)
