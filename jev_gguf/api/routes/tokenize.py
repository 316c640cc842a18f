"""llama-server's /tokenize, for clients that need a text's token count before sending it."""

from typing import Any

from pydantic import BaseModel, Field, field_validator
from starlette.requests import Request
from starlette.responses import Response

from jev_gguf.api.http import bodies
from jev_gguf.api.http.auth import derive_credential_scope
from jev_gguf.api.http.service import Service
from jev_gguf.api.routes.decision import render_json
from jev_gguf.errors import RequestError
from jev_gguf.schema import limits
from jev_gguf.schema.validation import make_text_length_error, validate_model

PATH = "/tokenize"
EXAMPLE = {"content": "An empty jam jar."}


class TokenizeBody(BaseModel):
    content: str = Field(description="Tokenized like a state: special tokens are neither added nor parsed.")
    add_special: bool | None = Field(False, description="Rejected if true.")
    parse_special: bool | None = Field(False, description="Rejected if true.")
    with_pieces: bool | None = Field(False, description="Rejected if true.")

    @field_validator("add_special", "parse_special", "with_pieces")
    @classmethod
    def _reject_if_true(cls, value: bool | None) -> bool | None:
        if value:
            raise ValueError("is not supported, because this route returns only the token ids of plain text; omit it")
        return value


async def handle_tokenize(http_request: Request, service: Service) -> Response:
    pipeline = service.get_pipeline()
    async with service.admission.admit(http_request, pipeline.queue) as (data, reservation):
        text = await service.admission.parse(data, http_request.headers, reservation, _parse_content)
        del data
        with service.cancel_on_shutdown(), bodies.cancel_on_disconnect(http_request):
            token_ids = await pipeline.tokenize_for_client(
                text, limits.MAX_TOTAL_TOKENS, derive_credential_scope(http_request.headers)
            )
    return render_json({"tokens": token_ids})


def _parse_content(raw_body: Any, uploads: dict[str, bytes]) -> str:
    if uploads:
        raise RequestError("is not supported; only the text in `content` is tokenized", param=next(iter(uploads)))
    text = validate_model(TokenizeBody, raw_body).content
    if len(text) > limits.MAX_TEXT_CHARS:
        raise make_text_length_error("content")
    return text
