"""Unsupported request fields that would change the output of /v1/chat/completions or /v1/responses.

They are rejected, because OpenAI's clients do not display warnings.
"""

from typing import Annotated, Any

from pydantic import Field, field_validator

from jev_gguf.api.structured.output_spec import reject_field
from jev_gguf.schema.systemone import CommonFields

UnsupportedTextConstraint = Annotated[
    Any, reject_field("constrains text generation, which is not supported; send a schema")
]
UnsupportedSystemPrompt = Annotated[Any, reject_field("is not supported; send it as a message whose role is system")]
_ExternalContext = Annotated[Any, reject_field("is not supported; put the content in a message")]
_SamplingConstraint = Annotated[Any, reject_field("is not supported, because no token is sampled; omit it")]
_SystemOneQuestions = Annotated[
    Any, reject_field("is not supported on this route; send a schema, or use /v1/systemone")
]


class UnsupportedFields(CommonFields):
    n: int | None = Field(None, description="Rejected unless 1.")
    system: UnsupportedSystemPrompt = None
    questions: _SystemOneQuestions = None
    documents: _ExternalContext = None
    web_search_options: _ExternalContext = None
    guided_regex: UnsupportedTextConstraint = None
    guided_grammar: UnsupportedTextConstraint = None
    grammar: UnsupportedTextConstraint = None
    logit_bias: _SamplingConstraint = None
    bad_words: _SamplingConstraint = None
    allowed_token_ids: _SamplingConstraint = None

    @field_validator("n")
    @classmethod
    def _validate_n(cls, n: int | None) -> int | None:
        if n not in (None, 1):
            raise ValueError("must be 1, because nothing is sampled; the response has each option's probability")
        return n
