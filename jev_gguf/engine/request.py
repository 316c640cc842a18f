"""The engine's per-request state."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from jev_gguf.engine.fairness import Priority
from jev_gguf.engine.prefixes.tree import Node
from jev_gguf.engine.prompt import Embeddings, Prompt, PromptOutput, RequestOutput


@dataclass(eq=False)
class EngineRequest:
    """A group of prompts whose outputs are returned together."""

    prompts: Sequence[Prompt]
    future: Future[RequestOutput] = field(default_factory=Future)
    priority: Priority = field(init=False)
    pending: dict[int, Node] = field(default_factory=dict)  # index of a waiting prompt -> its leaf in the prefix tree
    outputs: dict[int, PromptOutput] = field(default_factory=dict)  # by prompt index
    embedding_futures: dict[bytes, Future[Embeddings]] = field(default_factory=dict)  # by `MediaChunk.digest`
