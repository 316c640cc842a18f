"""The routes of TypeSafe's System One API, with other servers' extensions. The parser is `schema.systemone`."""

from dataclasses import replace
from typing import Any

from jev_gguf.api.routes.decision import DecisionRoute
from jev_gguf.schema import systemone

EXAMPLE: dict[str, Any] = {
    "state": "I was charged twice for my order. Please refund the second payment.",
    "questions": {
        "refund": {"type": "noul", "instructions": "Does the customer ask for a refund?"},
        "want": {
            "type": "choice",
            "instructions": "What does the customer want?",
            "criteria": ["to track a parcel", "a refund", "to reset a password"],
        },
        "urgency": {"type": "score", "instructions": "How urgent is it?", "criteria": ["can wait", "today", "now"]},
    },
}

ROUTE = DecisionRoute(
    "/v1/systemone",
    "Typed questions about one state",
    systemone.SystemOneBody,
    EXAMPLE,
    systemone.parse_request,
    accepts_question_ids=True,
)
OPENROUTER_ROUTE = replace(ROUTE, path="/api/alpha/decisions", summary="/v1/systemone at OpenRouter's path")
