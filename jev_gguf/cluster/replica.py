"""A Ray actor that loads one model and runs the same ASGI application as `jev-gguf serve`."""

import asyncio
import dataclasses
import logging
import os
import sys
from typing import Any

import ray
from starlette.responses import Response
from starlette.types import Message, Scope

from jev_gguf.api.app import create_app
from jev_gguf.api.http.forwarder import build_forwarded_response
from jev_gguf.api.http.service import Service
from jev_gguf.inference.pipeline import Pipeline
from jev_gguf.llama.backend import count_physical_cores
from jev_gguf.settings import Settings

log = logging.getLogger(__name__)


class Replica:
    async def __init__(self, model: str | None, settings: Settings, questions: dict[str, Any]) -> None:  # type: ignore[misc]
        """Load the model. Ray awaits the constructor, and sends requests only after it returns."""
        logging.getLogger("jev_gguf").addHandler(logging.StreamHandler())
        logging.getLogger("jev_gguf").setLevel(logging.INFO)
        sys.setswitchinterval(0.001)  # the engine thread must reacquire the GIL between llama.cpp calls
        settings = apply_resource_limits(ray.get_runtime_context().get_assigned_resources(), settings)
        self._service = Service(lambda: Pipeline(model, settings), questions)
        self._app = create_app(self._service)
        while self._service.status == "loading":
            await asyncio.sleep(0.05)
        if self._service.failure is not None:
            raise self._service.failure

    async def check_health(self) -> None:
        """Exit the process if the model has failed. After an exception, Ray would route here for two more checks."""
        if self._service.failure is not None:
            log.error("The model failed on this replica: %s", self._service.failure)
            os._exit(1)

    async def process_request(self, scope: Scope, body: bytes) -> Response:
        """Run the ASGI application and return its buffered response. Ray cancels this call on a client disconnect."""
        receive_queue: asyncio.Queue[Message] = asyncio.Queue()
        receive_queue.put_nowait({"type": "http.request", "body": body})
        sent_messages: list[Message] = []

        async def collect_message(message: Message) -> None:
            sent_messages.append(message)

        await self._app(scope, receive_queue.get, collect_message)
        start_message, *body_messages = sent_messages
        content = b"".join(message["body"] for message in body_messages)
        return build_forwarded_response(start_message["status"], start_message["headers"], content)


def apply_resource_limits(resources: dict[str, float], settings: Settings) -> Settings:
    """Restrict `settings` to the CPUs and GPUs in `resources`, which Ray reserves but does not enforce."""
    threads = settings.threads or max(min(int(resources.get("CPU", 1)), count_physical_cores()), 1)
    return dataclasses.replace(settings, threads=threads, gpu_layers=settings.gpu_layers if resources.get("GPU") else 0)
