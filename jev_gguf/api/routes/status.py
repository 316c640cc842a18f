"""Routes that describe the server: models, questions, limits, health and metrics."""

from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import APIRouter, Path
from fastapi.responses import Response

from jev_gguf.api.errors import build_health_response
from jev_gguf.api.http.service import Service
from jev_gguf.api.metrics import Metrics
from jev_gguf.errors import RequestError
from jev_gguf.schema import limits

MODEL_ALIASES = ("jev-latest", "jev-preview")


def create_status_router(service: Service, metrics: Metrics) -> APIRouter:
    # Each route's `name` determines its OpenAPI operation id, which generated clients depend on.
    router = APIRouter(tags=["Server"])

    def build_model_entries() -> list[dict[str, Any]]:
        """Return an entry for the model and for each alias, with the fields of both OpenAI's and TypeSafe's lists."""
        info = service.get_pipeline().info
        modalities = "text, images and video" if info.vision else "text"
        shared_fields = {
            "object": "model",
            "created": info.created,
            "owned_by": "jev-gguf",
            "description": f"{info.name} in the {info.format} format; reads {modalities}",
            "max_model_len": info.max_input_tokens,  # vLLM's name, which llama-swap reads first
            "context_length": info.max_input_tokens,
            "release_date": datetime.fromtimestamp(info.created, UTC).date().isoformat(),
        }
        return [{"id": name, "name": name, **shared_fields} for name in dict.fromkeys((info.name, *MODEL_ALIASES))]

    @router.get("/v1/models", name="models", summary="The served model and its aliases")
    async def list_models() -> dict[str, Any]:
        model_entries = build_model_entries()
        return {"object": "list", "data": model_entries, "models": model_entries}

    @router.get("/v1/models/{id:path}", name="model", summary="One model")
    async def get_model(
        id: Annotated[str, Path(openapi_examples={"alias": {"value": MODEL_ALIASES[0]}})],
    ) -> dict[str, Any]:
        for entry in build_model_entries():
            if entry["id"] == id:
                return entry
        raise RequestError("is not served here; see /v1/models", param="model", code="model_not_found")

    @router.get("/v1/questions", name="questions", summary="The questions that a request can refer to by id")
    async def list_questions() -> dict[str, Any]:
        service.get_pipeline()  # raises until the model and its linear probes are loaded
        return {"questions": service.questions.bodies, "learned": service.questions.learned_ids}

    @router.get("/v1/limits", name="get_limits", summary="Per-request limits")
    async def get_limits() -> dict[str, Any]:
        pipeline = service.get_pipeline()
        info, settings = pipeline.info, pipeline.settings
        return {
            **pipeline.identity.to_limits(),
            "readout": pipeline.readout_config.readout,
            "passed_check": pipeline.passed_check,
            "vision": info.vision,
            "reranker": pipeline.readout_config.compiler.format.is_reranker,
            "max_input_tokens": info.max_input_tokens,
            "max_total_input_tokens": limits.MAX_TOTAL_TOKENS,
            "max_questions": limits.MAX_QUESTIONS,
            "max_answers_per_question": min(info.max_options, limits.MAX_OPTIONS),
            "max_levels": min(pipeline.readout_config.compiler.format.get_max_options("score"), limits.MAX_LEVELS),
            "max_schema_depth": limits.MAX_SCHEMA_DEPTH,
            "max_schema_values": limits.MAX_SCHEMA_VALUES,
            "max_schema_integers": limits.MAX_SCHEMA_INTEGERS,
            "max_body_bytes": limits.MAX_BODY_BYTES,
            "max_body_silence_seconds": limits.BODY_READ_TIMEOUT_S,
            "min_upload_bytes_per_second": limits.MIN_UPLOAD_BYTES_PER_SECOND,
            "max_json_depth": limits.MAX_DEPTH,
            "max_json_values": limits.MAX_VALUES,
            "max_text_characters": limits.MAX_TEXT_CHARS,
            "max_padding_characters": limits.MAX_PADDING_CHARS,
            "max_debug_characters": limits.MAX_DEBUG_CHARS,
            "max_images": limits.MAX_MEDIA if info.vision else 0,
            "max_image_pixels": limits.MAX_PIXELS,
            "max_request_pixels": limits.MAX_REQUEST_PIXELS,
            "max_aspect_ratio": limits.MAX_ASPECT_RATIO,
            "max_image_tokens": info.max_image_tokens,
            "max_video_frames": limits.MAX_FRAMES,
            "max_request_frames": limits.MAX_REQUEST_FRAMES,
            "max_video_pixels": limits.MAX_VIDEO_PIXELS,
            "max_video_file_frames": limits.MAX_VIDEO_FILE_FRAMES,
            "max_video_decode_seconds": limits.MAX_VIDEO_DECODE_S,
            "max_media_file_bytes": limits.MAX_FILE_BYTES,
            "max_media_fetch_seconds": limits.MAX_FETCH_S,
            "max_concurrent_requests": settings.max_queue,
            "max_waiting_body_bytes": limits.MAX_WAITING_BODY_BYTES,
            "max_waiting_picture_bytes": limits.MAX_WAITING_IMAGE_BYTES,
            "media_urls": bool(settings.media_hosts),
            "media_paths": settings.media_root is not None,
        }

    @router.get(
        "/health", name="health", summary="200 once the model is ready", responses={503: {"description": "Not ready"}}
    )
    async def get_health() -> Response:
        return build_health_response(
            service.status, service.loaded_pipeline.info.name if service.loaded_pipeline else None
        )

    @router.get("/health/live", name="live", summary="200 while the process runs")
    async def get_liveness() -> dict[str, str]:
        return {"status": "ok"}

    @router.get("/metrics", name="get_metrics", summary="Prometheus metrics", response_class=Response)
    async def get_metrics() -> Response:
        return await metrics.render_metrics()

    return router
