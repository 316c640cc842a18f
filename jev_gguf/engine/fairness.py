"""Shortest-remaining-first scheduling, with aging to prevent starvation."""

from collections.abc import Iterable
from dataclasses import dataclass

# A starved request is served one token for every this many tokens served to newer requests.
STARVATION_TOKEN_RATIO = 3


@dataclass(eq=False)
class Priority:
    """The scheduling state of one request."""

    request_id: int  # increases in arrival order
    total_tokens: int  # the tokens that the request needs evaluated, excluding cached ones
    served_tokens: int = 0
    # Tokens served to newer requests while this one waited. Decreases when it is served while starved.
    bypassed_tokens: int = 0

    @property
    def is_starved(self) -> bool:
        return self.bypassed_tokens > self.total_tokens

    def get_sort_key(self) -> tuple[int, int]:
        """Lower keys are scheduled first."""
        return -1 if self.is_starved else max(0, self.total_tokens - self.served_tokens), self.request_id


def record_served_tokens(priority: Priority, num_tokens: int, waiting: Iterable[Priority]) -> None:
    """Record that the request with `priority` was served `num_tokens` while the `waiting` requests were not."""
    priority.served_tokens += num_tokens
    if priority.is_starved:
        priority.bypassed_tokens -= STARVATION_TOKEN_RATIO * num_tokens
    for waiting_priority in waiting:
        if waiting_priority.request_id < priority.request_id:
            waiting_priority.bypassed_tokens += num_tokens
