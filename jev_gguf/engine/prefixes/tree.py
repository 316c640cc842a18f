"""A radix tree of the tokens of all waiting, running and cached prompts.

Prompts with different `Prompt.cache_scope` branch after `Prompt.shared_length` tokens, even if later tokens are equal.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from jev_gguf.engine.prompt import Prompt, PromptOutput, TokenIds, count_common_prefix

type Snapshot = NDArray[np.uint8]  # a sequence's KV cells and recurrent state, serialized to host memory


@dataclass(eq=False, slots=True)
class Node:
    """The prefix of length `end`. `token_ids` is the edge from the parent."""

    token_ids: TokenIds
    end: int
    parent: Node | None
    children: dict[bytes, Node] = field(default_factory=dict)
    num_waiting: int = 0  # waiting prompts that have this prefix
    prompts: list[Prompt] = field(default_factory=list)  # waiting prompts that end at this node
    sequence_id: int | None = None  # the idle sequence attached to this node
    snapshot: Snapshot | None = None
    output: PromptOutput | None = None
    output_pending: bool = False  # the running batch will produce `output`
    cache_scope: bytes = b""  # set only on the first node after a prompt's `shared_length`
    # Only retention.py writes the next three fields.
    hot: bool = False  # later requests are likely to resume from this node
    resident: bool = False  # the attached sequence is retained for later requests
    first_request_id: int | None = None  # the first request with a cache breakpoint here; -1 after a repeat is counted

    @property
    def key(self) -> bytes:
        """This node's key in `parent.children`."""
        return _make_child_key(self.token_ids, self.cache_scope)

    @property
    def resumable(self) -> bool:
        """Whether a prompt can continue from this node without evaluating its prefix."""
        return self.sequence_id is not None or self.snapshot is not None

    def get_path(self) -> list[Node]:
        """Return the nodes from the root to this node, inclusive."""
        nodes: list[Node] = []
        node: Node | None = self
        while node is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    def iter_descendants(self) -> Iterator[Node]:
        stack = list(self.children.values())
        while stack:
            node = stack.pop()
            yield node
            stack += node.children.values()


def create_root() -> Node:
    return Node(np.empty(0, dtype=np.int64), 0, None)


def insert_prompt(root: Node, prompt: Prompt) -> Node:
    """Insert the prompt's tokens and return the node at its end."""
    if not prompt.cache_scope:
        return _insert_tokens(_insert_tokens(root, prompt.prefix), prompt.suffix)
    token_ids = np.concatenate((prompt.prefix, prompt.suffix))
    # The last token is always in the scope's subtree, so outputs are never shared across scopes.
    shared_length = min(prompt.shared_length, prompt.continuations_start, len(prompt) - 1)
    shared_node = _insert_tokens(root, token_ids[:shared_length])
    return _insert_tokens(shared_node, token_ids[shared_length:], prompt.cache_scope)


def get_or_split_node(node: Node, end: int) -> Node:
    """Return the node at offset `end` on the path to `node`, splitting an edge if necessary."""
    while node.parent is not None and node.parent.end >= end:
        node = node.parent
    parent = node.parent
    if parent is None or node.end == end:
        return node
    # Copy, because a view of a few tokens would keep a long prompt's entire array alive.
    leading_ids, node.token_ids = node.token_ids[: end - parent.end].copy(), node.token_ids[end - parent.end :].copy()
    cache_scope, node.cache_scope = node.cache_scope, b""
    split_node = Node(leading_ids, end, parent, {node.key: node}, node.num_waiting, cache_scope=cache_scope)
    parent.children[split_node.key] = node.parent = split_node
    return split_node


def get_tokens_between(start_node: Node, end_node: Node) -> TokenIds:
    parts = []
    node: Node | None = end_node
    while node is not None and node is not start_node:
        parts.append(node.token_ids)
        node = node.parent
    return np.concatenate(parts[::-1])


def prune_branch(node: Node) -> None:
    """Remove `node` and then its ancestors, up to the first one that is still in use."""
    while node.parent and not (
        node.children or node.num_waiting or node.resumable or node.output_pending or node.output
    ):
        parent, node.parent = node.parent, None
        del parent.children[node.key]
        node = parent


def _insert_tokens(node: Node, token_ids: TokenIds, cache_scope: bytes = b"") -> Node:
    """Insert `token_ids` below `node` and return the last node. A `cache_scope` selects that scope's subtree."""
    while len(token_ids):
        key = _make_child_key(token_ids, cache_scope)
        child = node.children.get(key)
        if child is None:
            child = Node(token_ids.copy(), node.end + len(token_ids), node, cache_scope=cache_scope)
            node.children[key] = child
            return child
        num_common = count_common_prefix(child.token_ids, token_ids)
        node, token_ids, cache_scope = get_or_split_node(child, node.end + num_common), token_ids[num_common:], b""
    return node


def _make_child_key(token_ids: TokenIds, cache_scope: bytes) -> bytes:
    return cache_scope + token_ids[:1].tobytes()
