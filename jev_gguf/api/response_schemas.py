"""Response schemas, used only for the OpenAPI document. Responses are built as plain dictionaries, for speed."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field

Probability = Annotated[float, Field(ge=0, le=1)]
Confidence = Annotated[Probability, Field(description="0 for a uniform distribution, and 1 for a certain answer.")]
Score = Annotated[float, Field(ge=0, description="The expected level, counted from 0.")]
FieldProbabilities = Annotated[dict[str, dict[str, Probability]], Field(description="By field, and then by value.")]
# pydantic ignores `default_factory` inside a `type` statement, so this generic alias needs a TypeVar.
T = TypeVar("T")
# An optional field that is never null. `default=None` would appear in the JSON schema, unlike `default_factory`.
Omittable = Annotated[T, Field(default_factory=lambda: None)]


class DebugInfo(BaseModel):
    """Added by `debug=1`. Keys are question ids, or `id@s` for rotation s."""

    prompts: dict[str, str]
    replies: dict[str, list[list[str]]] | None = Field(
        None, description="With the `names` readout: the continuations scored for each option."
    )
    label_logits: dict[str, list[float]]
    logits: dict[str, list[float]] = Field(description="Combined over rotations, in the request's option order.")
    tokens_computed: int
    tokens_reused: int
    timings_ms: dict[str, float]
    scaled_images: list[dict[str, Any]]


class PromptTimings(BaseModel):
    """The prompt's token counts and time, with llama-server's field names."""

    prompt_n: int = Field(description="Tokens computed.")
    cache_n: int = Field(description="Tokens taken from the cache.")
    prompt_ms: float
    prompt_per_second: float
    predicted_n: Literal[0]


class MediaRead(BaseModel):
    """The pages or frames read from a multi-page image or a video."""

    param: str = Field(description="The path of the request field that contains the file.")
    pages: Omittable[int] = Field(description="The number of pages; all were read.")
    times: Omittable[list[float]] = Field(description="The timestamps of the sampled video frames, in seconds.")


class DecisionResponse(BaseModel):
    model: str = Field(description="The model that answered.")
    timings: PromptTimings
    x_learned: Omittable[list[str]]
    x_media: Omittable[list[MediaRead]]
    x_warnings: Omittable[list[str]]
    x_jev: Omittable[DebugInfo]


class InputTokensDetails(BaseModel):
    cached_tokens: int
    cache_write_tokens: Omittable[Literal[0]]


class InputUsage(BaseModel):
    input_tokens: int = Field(description="The state's tokens once plus each question's, including cached tokens.")
    input_tokens_details: InputTokensDetails


class SystemOneUsage(InputUsage):
    output_tokens: Literal[0]


class SystemOneNoul(BaseModel):
    type: Literal["noul"]
    noul: Probability = Field(description="The probability of yes.")


class SystemOneChoice(BaseModel):
    type: Literal["choice"]
    choice: str
    probabilities: dict[str, Probability] = Field(description="By option name.")
    confidence: Confidence


class SystemOneScore(BaseModel):
    type: Literal["score"]
    score: Score
    legend: dict[str, Any] = Field(description="Each level from the request, by index.")
    probabilities: dict[str, Probability] = Field(description="By level index.")
    confidence: Confidence


class SystemOneResponse(DecisionResponse):
    answers: dict[str, SystemOneNoul | SystemOneChoice | SystemOneScore] = Field(description="By question id.")
    usage: SystemOneUsage


class DecisionsPredicate(BaseModel):
    type: Literal["predicate"]
    name: str | None
    probability: Probability


class ValueProbability(BaseModel):
    value: str | bool
    probability: Probability


class DecisionsChoice(BaseModel):
    type: Literal["choice"]
    name: str | None
    choice: str | bool
    confidence: Confidence
    probabilities: list[ValueProbability]


class LevelProbability(BaseModel):
    label: str
    value: int
    probability: Probability


class DecisionsScore(BaseModel):
    type: Literal["score"]
    name: str | None
    score: Score
    confidence: Confidence
    probabilities: list[LevelProbability]


class OutputTokensDetails(BaseModel):
    reasoning_tokens: Literal[0]


class DecisionsUsage(SystemOneUsage):
    total_tokens: int
    output_tokens_details: OutputTokensDetails


class DecisionsResponse(DecisionResponse):
    answers: list[DecisionsPredicate | DecisionsChoice | DecisionsScore] = Field(description="In the questions' order.")
    usage: DecisionsUsage


# Verdict is another decision server. Its response fields are those of /v1/noul, /v1/choice and /v1/score.
class NoulVerdict(BaseModel):
    probability: Probability = Field(description="The probability that the claim is true.")


class ChoiceVerdict(BaseModel):
    choice: int = Field(description="The index of the most probable option.")
    probabilities: list[Probability]


class ScoreVerdict(BaseModel):
    score: Score
    probabilities: list[Probability]


class SingleResponse(DecisionResponse):
    usage: InputUsage
    latency_ms: int


class NoulResponse(SingleResponse, NoulVerdict):
    pass


class ChoiceResponse(SingleResponse, ChoiceVerdict):
    pass


class ScoreResponse(SingleResponse, ScoreVerdict):
    pass


class TopLogprob(BaseModel):
    token: str = Field(description="A complete value, or the JSON syntax between two values.")
    logprob: float
    bytes: list[int]


class Logprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(BaseModel):
    content: list[Logprob]
    refusal: None


class CalledFunction(BaseModel):
    name: str
    arguments: str = Field(description="JSON that matches the function's `parameters` schema.")


class ToolCall(BaseModel):
    id: str
    type: Literal["function"]
    function: CalledFunction


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None = Field(description="JSON that matches the schema, an option or level, or `true` or `false`.")
    tool_calls: Omittable[list[ToolCall]]


class ChatChoice(BaseModel):
    index: Literal[0]
    message: AssistantMessage
    logprobs: Omittable[ChatLogprobs]
    finish_reason: Literal["stop", "tool_calls"]


class ChatUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: Literal[0]
    total_tokens: int
    input_tokens_details: InputTokensDetails


class ChatResponse(DecisionResponse):
    id: str
    object: Literal["chat.completion"]
    created: int
    choices: list[ChatChoice]
    usage: ChatUsage
    verdict: Omittable[NoulVerdict | ChoiceVerdict | ScoreVerdict] = Field(
        description="Present if the request has no schema."
    )
    x_probabilities: Omittable[FieldProbabilities]
    x_unread_messages: Omittable[int] = Field(description="The number of messages ignored because `state` was set.")


class OutputText(BaseModel):
    type: Literal["output_text"]
    text: str = Field(description="JSON that matches the schema.")
    annotations: list[Any]
    logprobs: list[Logprob]


class OutputMessage(BaseModel):
    type: Literal["message"]
    id: str
    status: Literal["completed"]
    role: Literal["assistant"]
    content: list[OutputText]


class OutputCall(CalledFunction):
    type: Literal["function_call"]
    id: str
    status: Literal["completed"]
    call_id: str
    logprobs: Omittable[list[Logprob]]


class ResponsesResponse(DecisionResponse):
    id: str
    object: Literal["response"]
    created_at: int
    status: Literal["completed"]
    error: None
    incomplete_details: None
    output: list[OutputMessage | OutputCall]
    text: dict[str, Any]
    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: Literal[False]
    store: Literal[False]
    usage: DecisionsUsage
    x_probabilities: FieldProbabilities


class RerankResult(BaseModel):
    index: int = Field(description="The position in the request's `documents`.")
    relevance_score: float = Field(description="The probability of relevance, not rounded; log-odds with `raw_scores`.")
    document: Omittable[dict[str, Any]] = Field(description="Present with `return_documents`; always has `text`.")


class RerankUsage(BaseModel):
    prompt_tokens: int = Field(description="The tokens of the query and the documents, including cached tokens.")
    total_tokens: int
    input_tokens_details: InputTokensDetails


class RerankTokens(BaseModel):
    input_tokens: int


class RerankMeta(BaseModel):
    """The usage and the warnings, in the fields that Cohere's clients read."""

    tokens: RerankTokens
    warnings: list[str]


class RerankResponse(DecisionResponse):
    object: Literal["list"]
    results: list[RerankResult] = Field(description="By descending score. Ties keep the request's order.")
    usage: RerankUsage
    meta: RerankMeta


class TeiRank(BaseModel):
    """One result of a request with `texts`. The first result also has the response's `x_` fields, if any."""

    index: int
    score: float
    text: Omittable[str] = Field(description="Present with `return_text`.")


class TokenizeResponse(BaseModel):
    tokens: list[int]


class ErrorInfo(BaseModel):
    message: str
    type: Literal["invalid_request_error", "authentication_error", "rate_limit_error", "server_error"]
    param: str | None = Field(description="The dotted path of the invalid field.")
    code: str


class ErrorDetail(BaseModel):
    error_type: str
    message: str


class ErrorResponse(BaseModel):
    error: ErrorInfo
    detail: ErrorDetail


class FieldDetail(BaseModel):
    loc: list[str]
    msg: str
    type: str


class InvalidRequestResponse(BaseModel):
    error: ErrorInfo
    detail: list[FieldDetail]
