"""Runs the application under uvicorn, with a graceful shutdown that has a timeout."""

import asyncio
import json
import logging
import os
import signal
import sys
import threading
import traceback
from socket import socket
from types import FrameType
from typing import NoReturn

import uvicorn
from starlette.types import ASGIApp

from jev_gguf.api.http.service import Service
from jev_gguf.api.http.uvicorn_config import DRAIN_TIMEOUT_S, EXIT_TIMEOUT_S, create_config, get_base_url
from jev_gguf.errors import JevError

log = logging.getLogger(__name__)


class _ModelServer(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, service: Service, url: str, requires_api_key: bool, example_body: object
    ) -> None:
        super().__init__(config)
        self._service = service
        self._url = url
        self._requires_api_key = requires_api_key
        self._example_body = example_body
        self._logged_ready = False

    async def on_tick(self, counter: int) -> bool:
        if self._service.failure is not None and not self._service.draining:
            self._start_drain()  # the process then exits, so that a supervisor can restart it
        elif self._service.loaded_pipeline and not self._logged_ready:
            self._logged_ready = True
            auth_option = " -H 'Authorization: Bearer KEY'" if self._requires_api_key else ""
            body, model_name = json.dumps(self._example_body), self._service.loaded_pipeline.info.name
            log.info("Serving %s. The playground is at %s/ and the API at %s/docs", model_name, self._url, self._url)
            log.info(
                "Try: curl %s/v1/systemone%s -H 'Content-Type: application/json' -d '%s'", self._url, auth_option, body
            )
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if not self._service.draining:
            self._start_drain()
        elif sig == signal.SIGINT:
            self.exit_process()

    def exit_process(self) -> NoReturn:
        """Exit without freeing the model or joining its threads, because either could block indefinitely."""
        failure = self._service.failure
        if isinstance(failure, JevError | OSError):
            print(f"Error: {failure}", file=sys.stderr)
        elif failure is not None:
            traceback.print_exception(failure)
        sys.stderr.flush()
        os._exit(0 if failure is None else 1)

    def _start_drain(self) -> None:
        """Stop accepting requests, and schedule the abort of those in flight and then the process exit."""
        self._service.draining = self.should_exit = True
        threading.Timer(
            DRAIN_TIMEOUT_S, asyncio.get_running_loop().call_soon_threadsafe, [self._service.abort_requests]
        ).start()
        threading.Timer(EXIT_TIMEOUT_S, self.exit_process).start()


def run_server(
    app: ASGIApp, service: Service, listener: socket, *, requires_api_key: bool, example_body: object
) -> NoReturn:
    """Serve `app`, then exit the process. `example_body` is the body of the curl example logged at startup."""
    server = _ModelServer(create_config(app), service, get_base_url(listener), requires_api_key, example_body)
    server.run([listener])
    server.exit_process()
