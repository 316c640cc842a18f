"""The OpenAPI document. POST endpoints parse their own bodies, so FastAPI cannot infer their schemas."""

from collections.abc import Iterable
from typing import Any, override

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode, JsonSchemaValue, models_json_schema

from jev_gguf.api import response_schemas as schemas
from jev_gguf.api.protocols import chat, decisions, rerank, responses, single_question
from jev_gguf.api.routes import tokenize
from jev_gguf.api.routes.decision import DecisionRoute
from jev_gguf.schema.systemone import SystemOneBody
from jev_gguf.settings import CHOICES
from jev_gguf.version import __version__

_REF_TEMPLATE = "#/components/schemas/{model}"
_QUERY_PARAMETERS = {
    "debug": ({"type": "boolean"}, "Adds `x_jev`: prompts, label logits, token counts and timings."),
    "debias": (
        {"type": "string", "pattern": "^(full|[1-9][0-9]*)$"},
        "The number of option rotations to average, or `full`.",
    ),
    "debias_margin": (
        {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
        "Stops `debias=full` early once the top option leads by this margin.",
    ),
    "readout": (
        {"type": "string", "enum": list(CHOICES["readout"])},
        "The scoring method; overrides the server's default. A decision model supports only `letters`.",
    ),
}
_RESPONSE_MODELS: dict[type[BaseModel], type[BaseModel]] = {
    SystemOneBody: schemas.SystemOneResponse,
    decisions.DecisionsBody: schemas.DecisionsResponse,
    single_question.ChoiceBody: schemas.ChoiceResponse,
    single_question.ScoreBody: schemas.ScoreResponse,
    single_question.NoulBody: schemas.NoulResponse,
    chat.ChatBody: schemas.ChatResponse,
    responses.ResponsesBody: schemas.ResponsesResponse,
    rerank.RerankBody: schemas.RerankResponse,
    tokenize.TokenizeBody: schemas.TokenizeResponse,
}
_STREAM_DESCRIPTIONS: dict[type[BaseModel], str] = {
    chat.ChatBody: "With `stream`: one chunk, the usage if requested, and `[DONE]`.",
    responses.ResponsesBody: "With `stream`: OpenAI's events, with the complete text in one delta.",
}
_ERROR_DESCRIPTIONS = {
    "4XX": "The request is invalid, the API key is wrong (401), or the queue is full (429).",
    "5XX": "The model is loading or the server is stopping (503), or the model has failed (500).",
}


class _SchemaGenerator(GenerateJsonSchema):
    """Names and titles each component with `_get_component_name`."""

    @override
    def normalize_name(self, name: str) -> str:
        return super().normalize_name(_get_component_name(name))

    @override
    def model_schema(self, schema: Any) -> JsonSchemaValue:
        return super().model_schema(schema) | {"title": _get_component_name(schema["cls"].__name__)}


def _get_component_name(class_name: str) -> str:
    """Map the class name `XResponse` to `XReply`, the name in earlier releases, which generated clients depend on."""
    return f"{class_name.removesuffix('Response')}Reply" if class_name.endswith("Response") else class_name


def build_document(app: FastAPI, routes: Iterable[DecisionRoute], api_key: str | None) -> dict[str, Any]:
    openapi_document = get_openapi(title="jev-gguf", version=__version__, routes=app.routes, servers=[{"url": "."}])
    response_models: list[type[BaseModel]] = [
        *_RESPONSE_MODELS.values(),
        schemas.TeiRank,
        schemas.ErrorResponse,
        schemas.InvalidRequestResponse,
    ]
    models: list[tuple[type[BaseModel], JsonSchemaMode]] = [
        (body_model, "validation") for body_model in _RESPONSE_MODELS
    ]
    models += [(response_model, "serialization") for response_model in response_models]
    _, definitions = models_json_schema(models, ref_template=_REF_TEMPLATE, schema_generator=_SchemaGenerator)
    components = openapi_document.setdefault("components", {})
    components.setdefault("schemas", {}).update(definitions["$defs"])
    parameters = [
        {"name": name, "in": "query", "required": False, "schema": schema, "description": description}
        for name, (schema, description) in _QUERY_PARAMETERS.items()
    ]
    for route in routes:
        operation = openapi_document["paths"][route.path]["post"]
        operation.update(_build_operation(route.body_model, route.example), parameters=parameters)
        if route.aliases:
            operation["description"] = f"Also at {', '.join(f'`{alias}`' for alias in route.aliases)}."
    operation = openapi_document["paths"][tokenize.PATH]["post"]
    operation.update(_build_operation(tokenize.TokenizeBody, tokenize.EXAMPLE), parameters=[])
    if api_key:
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        openapi_document["security"] = [{"key": []}]
    return openapi_document


def _build_operation(body_model: type[BaseModel], example: dict[str, Any]) -> dict[str, Any]:
    content = {"schema": _build_reference(body_model), "example": example}
    return {
        "requestBody": {"required": True, "content": {"application/json": content}},
        "responses": _build_responses(body_model),
    }


def _build_responses(body_model: type[BaseModel]) -> dict[str, Any]:
    responses_by_status = {"200": _build_response_object("The answer.", _RESPONSE_MODELS[body_model])}
    success_content = responses_by_status["200"]["content"]
    if body_model in _STREAM_DESCRIPTIONS:
        stream_schema = {"type": "string", "description": _STREAM_DESCRIPTIONS[body_model]}
        success_content["text/event-stream"] = {"schema": stream_schema}
    if body_model is rerank.RerankBody:
        json_content = success_content["application/json"]
        tei_schema = {"type": "array", "items": _build_reference(schemas.TeiRank)}
        json_content["schema"] = {"oneOf": [json_content["schema"], tei_schema]}
    if body_model is SystemOneBody:
        responses_by_status["422"] = _build_response_object("A field is invalid.", schemas.InvalidRequestResponse)
    for status, description in _ERROR_DESCRIPTIONS.items():
        responses_by_status[status] = _build_response_object(description, schemas.ErrorResponse)
    return responses_by_status


def _build_response_object(description: str, model: type[BaseModel]) -> dict[str, Any]:
    return {"description": description, "content": {"application/json": {"schema": _build_reference(model)}}}


def _build_reference(model: type[BaseModel]) -> dict[str, str]:
    return {"$ref": _REF_TEMPLATE.format(model=_get_component_name(model.__name__))}
