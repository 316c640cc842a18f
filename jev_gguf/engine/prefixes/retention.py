"""The cache admission policy: which prefix tree nodes are retained for other prompts, on the device or the host.

    pinned      A waiting prompt would resume from it. Releasing its sequence saves a snapshot, even over budget.
    resident    No waiting prompt needs it, but its sequence stays on the device for later requests.
    hot         Later requests are likely to resume from it, so prompts are split there and it is worth a snapshot.
    evictable   Any node that is not pinned. Evicted in LRU order when its sequence or memory is needed.

Splitting a prompt costs an extra forward pass, and a snapshot costs a transfer of the sequence to host memory. Both are
expensive with `EngineLimits.policy` "batched", so a prefix becomes hot only on its second occurrence. The "serial"
policy has one sequence, so no node is resident and a hot node gets a snapshot as soon as a prompt reaches it. Under
that policy a long prefix is hot immediately, and a short one only if short prefixes have been repeated recently.

The template prefix is the fixed text that every prompt starts with. It ends at `Prompt.cache_breakpoints[0]`.
"""

from jev_gguf.engine.chunking import is_chunk_boundary, round_down_to_boundary
from jev_gguf.engine.costs import CostModel
from jev_gguf.engine.limits import EngineLimits
from jev_gguf.engine.prefixes import tree
from jev_gguf.engine.prefixes.tree import Node
from jev_gguf.engine.prompt import Prompt

MIN_PREFIX_TOKENS = 64  # a shorter prefix consists mostly of the template prefix
# A prefix seen once gets a snapshot if evaluating it costs this many times as much, so the snapshot adds little time.
LONG_PREFIX_COST_RATIO = 4
# Minimum useful distance between two resumable nodes. One prompt's own cache breakpoints can be closer.
MIN_SPLIT_GAP_TOKENS = 24
SPLIT_BREAK_EVEN_HITS = 3  # cache hits that must amortize the extra forward pass of a split
MAX_SHORT_PREFIX_CREDITS = 8  # maximum number of short prefixes admitted after the last repeat
_MULTIPLE_REQUESTS = -1  # sentinel for `Node.first_request_id`


def is_pinned(node: Node, next_chunk_end: Node | None = None) -> bool:
    """Return whether `node` is the deepest resumable node of some waiting prompt.

    `next_chunk_end` is the end node of the chunk being planned. Prompts that end there count as finished. If none
    does, the sequence will stay attached there, so that node counts as resumable.
    """
    # Each entry is a descendant and the offsets of the resumable nodes on the path from `node` to it.
    stack: list[tuple[Node, tuple[int, ...]]] = [(node, ())] if node.num_waiting else []
    while stack:
        descendant, resumable_offsets = stack.pop()
        will_be_resumable = descendant is next_chunk_end and not descendant.prompts
        if descendant is not node and (descendant.resumable or will_be_resumable):
            resumable_offsets += (descendant.end,)
        for prompt in () if descendant is next_chunk_end else descendant.prompts:
            if not any(is_chunk_boundary(prompt, end) for end in resumable_offsets):
                return True
        stack += ((child, resumable_offsets) for child in descendant.children.values() if child.num_waiting)
    return False


class RetentionPolicy:
    """Decides which nodes to retain. It alone writes a node's `hot`, `resident` and `first_request_id`.

    If `caching` is false, only pinned nodes are retained.
    """

    def __init__(self, limits: EngineLimits, cost_model: CostModel, *, caching: bool) -> None:
        self._batched = limits.batched
        self._cost_model = cost_model
        self._caching = caching
        self._short_prefix_credits = 0  # the number of short prefixes that the serial policy may still admit

    @property
    def min_prefix_tokens(self) -> float:
        """The shortest prefix worth caching. A resident sequence changes the next batch, forcing a graph rebuild."""
        return max(MIN_PREFIX_TOKENS, self._cost_model.costs.graph_build_tokens) if self._batched else 0

    @property
    def min_split_gain_tokens(self) -> float:
        """The minimum tokens that a split must spare later requests, compared with resuming from the previous node."""
        if not self._batched:
            return 0
        return max(MIN_SPLIT_GAP_TOKENS, self._cost_model.costs.forward_overhead_tokens / SPLIT_BREAK_EVEN_HITS)

    def record_breakpoints(self, prompt: Prompt, leaf: Node, request_id: int) -> None:
        """Record the cache breakpoints of a new `prompt` of request `request_id` in the prefix tree."""
        if not self._caching:
            return
        previous_breakpoints = [node for node in leaf.get_path() if node.first_request_id not in (None, request_id)]
        if self._batched:
            admitted = bool(previous_breakpoints)
        else:
            admitted = self._admit_serial_prefix(prompt, leaf, previous_breakpoints)
        for index, offset in enumerate(prompt.cache_breakpoints):
            is_template_prefix = index == 0
            if not is_template_prefix and offset < self.min_prefix_tokens:
                continue
            if boundary := round_down_to_boundary(prompt, offset):
                node = tree.get_or_split_node(leaf, boundary)
                node.hot |= is_template_prefix or admitted
                if not is_template_prefix and node.first_request_id is None:
                    node.first_request_id = request_id

    def _admit_serial_prefix(self, prompt: Prompt, leaf: Node, previous_breakpoints: list[Node]) -> bool:
        """Return whether the prefix up to the prompt's last cache breakpoint becomes hot.

        A short prefix uses one of `_short_prefix_credits`, and the first repeat of a short prefix adds several.
        """
        if len(prompt.cache_breakpoints) < 2:
            return False
        template_end, last_breakpoint = prompt.cache_breakpoints[0], prompt.cache_breakpoints[-1]
        for node in previous_breakpoints:
            # Intermediate breakpoints exist for inputs that grow, such as logs. A match at one is not a repeat, but
            # only a common prefix, such as a template.
            is_repeat = node.first_request_id != _MULTIPLE_REQUESTS and node.end not in prompt.cache_breakpoints[:-1]
            if is_repeat and node.end - template_end < MIN_PREFIX_TOKENS:
                node.first_request_id = _MULTIPLE_REQUESTS
                self._short_prefix_credits = min(
                    self._short_prefix_credits + SPLIT_BREAK_EVEN_HITS, MAX_SHORT_PREFIX_CREDITS
                )
        if last_breakpoint - template_end >= MIN_PREFIX_TOKENS:
            return True
        boundary = round_down_to_boundary(prompt, last_breakpoint)
        if not self._short_prefix_credits or any(node.end == boundary and node.hot for node in leaf.get_path()):
            return False
        self._short_prefix_credits -= 1
        return True

    def on_prefix_hit(self, node: Node) -> None:
        """Record that a new request resumes from `node`. A resident node has now been seen twice, so it becomes hot."""
        node.hot |= node.resident

    def on_chunk_end(self, node: Node, *, tokens_to_split: int) -> None:
        """Record that a chunk ends at `node`, `tokens_to_split` tokens before a hot split point.

        If the chunk ends at the split point, or too near it to justify another split, `node` becomes hot.
        """
        node.hot |= tokens_to_split == 0 or tokens_to_split < self.min_split_gain_tokens

    def on_sequence_detached(self, node: Node) -> None:
        """Record that the sequence attached to `node` has been detached."""
        node.hot |= self.should_snapshot_on_eviction(node)
        node.resident = False

    def should_split_at(self, node: Node, start_node: Node, next_node: Node) -> bool:
        """Return whether later requests are likely to resume from `node`, between `start_node` and `next_node`."""
        # If this prompt diverges from a finished prompt here, the next prompt is likely to diverge here too.
        diverges_from_cached_prompt = len(node.children) > 1 and node.num_waiting == next_node.num_waiting
        min_offset = self.min_prefix_tokens if self._batched else start_node.end + MIN_SPLIT_GAP_TOKENS
        return self._caching and (node.hot or (diverges_from_cached_prompt and node.end >= min_offset))

    def make_resident(self, node: Node) -> None:
        """Mark the sequence attached to `node` as resident, if forking it later is likely to save work."""
        if self._batched and self._caching and node.sequence_id is not None:
            node.resident |= node.hot or node.end >= self.min_prefix_tokens

    def should_snapshot_immediately(self, node: Node) -> bool:
        """Return whether to save a snapshot as soon as a sequence reaches `node`, because it cannot stay resident."""
        return node.hot and not self._batched

    def should_snapshot_on_eviction(self, node: Node) -> bool:
        """Return whether to save a snapshot for later requests when the sequence at `node` is evicted."""
        if not node.resident:
            return False
        costs = self._cost_model.costs
        # Without a snapshot, a later request re-evaluates the prefix and pays for the split again.
        break_even_tokens = costs.snapshot_tokens - costs.forward_overhead_tokens
        if node.hot:
            return node.end >= break_even_tokens
        return node.end >= LONG_PREFIX_COST_RATIO * max(break_even_tokens, self.min_prefix_tokens)
