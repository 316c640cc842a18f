"""Split points: offsets where a prompt's chunk ends so that other prompts can resume from its KV cache.

Each split costs a forward pass. On a CPU that is cheap, so a prompt is split at every hot cache breakpoint (see
retention.py) and wherever waiting prompts diverge. On a GPU it is split only where that is likely to save time.
For three requests with the same long STATE, the input text that their questions are about:

    request 1   STATE QUESTION     one pass; the tree records the breakpoints, and no sequence is retained
    request 2   STATE | QUESTION   matches request 1's breakpoints, so it is split and a sequence stays at STATE
    request 3           QUESTION   forks that sequence

A request with several questions is always split at the end of STATE, so the next request already hits the cache.
"""

import itertools
from typing import NamedTuple

from jev_gguf.engine.chunking import find_max_chunk_end, round_down_to_boundary
from jev_gguf.engine.costs import Costs
from jev_gguf.engine.limits import EngineLimits
from jev_gguf.engine.prefixes.retention import RetentionPolicy
from jev_gguf.engine.prefixes.tree import Node
from jev_gguf.engine.prompt import MIN_CHUNK_TOKENS, Prompt


class SplitPoint(NamedTuple):
    offset: int
    hot: bool = False  # later requests are likely to resume from this offset


def find_next_split(
    prompt: Prompt, path: list[Node], limits: EngineLimits, retention: RetentionPolicy, costs: Costs
) -> SplitPoint:
    """Return the first split point on `path`, which runs from the prompt's resume node to its leaf."""
    start = path[0].end
    end = find_max_chunk_end(prompt, start, supports_mixed_batch=limits.supports_mixed_batch)
    overhead_tokens = costs.forward_overhead_tokens if limits.batched else 0
    last_breakpoint = None
    for node, next_node in itertools.pairwise(path[1:]):
        hot = retention.should_split_at(node, path[0], next_node)
        # For a prefix that spans several batches, one more pass is negligible and re-evaluation is expensive.
        is_long_prefix = limits.batched and node.first_request_id is not None and node.end > limits.max_batch_tokens
        is_template_prefix = start == 0 and node.first_request_id is None
        if node.first_request_id is not None:
            last_breakpoint = node

        if (hot or is_long_prefix) and (
            is_template_prefix or node.end == end or node.end - start >= retention.min_split_gain_tokens
        ):
            offset = node.end
        elif node.num_waiting > next_node.num_waiting and _count_duplicated_tokens(start, node) >= overhead_tokens:
            # Similar questions diverge just after the last breakpoint. Split there, where other questions can resume.
            if last_breakpoint and _count_duplicated_tokens(last_breakpoint.end, node) < overhead_tokens:
                offset = last_breakpoint.end
            else:
                offset = node.end
        else:
            continue
        boundary = round_down_to_boundary(prompt, offset)
        if boundary > end:
            break
        if boundary == end or boundary >= start + MIN_CHUNK_TOKENS:
            return SplitPoint(boundary, hot and offset == node.end)
    # A sequence is released when its prompt ends, so longer prompts that extend this one resume from just before that.
    leaf = path[-1]
    if leaf.num_waiting > len(leaf.prompts):
        boundary = round_down_to_boundary(prompt, leaf.end)
        if start + max(MIN_CHUNK_TOKENS, overhead_tokens) <= boundary < end:
            return SplitPoint(boundary)
    return SplitPoint(end)


def _count_duplicated_tokens(offset: int, branch_node: Node) -> int:
    """Count the tokens evaluated redundantly if the prompts that reach `branch_node` run separately from `offset`."""
    return (branch_node.end - offset) * (branch_node.num_waiting - 1)
