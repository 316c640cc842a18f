"""The parent process of a worker pool: resolves the model once, supervises the workers and stops them on exit."""

import asyncio
import logging
import os
import signal
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from types import FrameType
from typing import Any

import httpx2
import uvicorn

from jev_gguf.api.http import uvicorn_config
from jev_gguf.errors import JevError
from jev_gguf.models import ModelFiles, resolve_model
from jev_gguf.settings import Settings
from jev_gguf.workers.devices import CPU, build_device_environments
from jev_gguf.workers.worker import Worker

log = logging.getLogger(__name__)
# Slightly longer than the workers' exit timeout, so that their last responses are forwarded.
SHUTDOWN_TIMEOUT_S = uvicorn_config.EXIT_TIMEOUT_S + 0.5


class WorkerPool:
    def __init__(
        self,
        devices: list[str],
        model: str | None,
        api_key: str | None,
        flags: dict[str, Any],
        questions: dict[str, Any],
    ) -> None:
        # One connection per request: closing it signals a client disconnect to the worker, and is cheap on loopback.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        self.transport = httpx2.AsyncHTTPTransport(verify=False, limits=limits)  # no TLS, so no certificates to load
        device_environments = build_device_environments(devices, os.environ)
        self.workers = [
            Worker(index, device, os.environ | device_environments[index], self.transport, api_key)
            for index, device in enumerate(devices)
        ]
        self.model_name: str | None = None
        self.is_stopping = False
        self._fingerprint = ""
        self._model = model
        self._api_key = api_key
        self._flags = flags
        self._questions = questions

    def get_status(self) -> tuple[str, str | None]:
        """Return the health status and the model name."""
        if self.is_stopping:
            return "draining", self.model_name
        all_started = all(worker.has_been_ready for worker in self.workers)
        any_ready = any(worker.upstream for worker in self.workers)
        return "ok" if all_started and any_ready else "loading", self.model_name

    def stop(self) -> None:
        self.is_stopping = True
        for worker in self.workers:
            worker.stop()

    async def run(self) -> None:
        """Run until stopped or canceled. Raises if the model cannot be resolved or a worker fails to start."""
        files = await asyncio.wrap_future(self._resolve_model_in_thread())
        self.model_name = files.name
        # Workers get the resolved paths, so that a restarted worker does not resolve to a newer model.
        flags = self._flags | {
            "model": files.model,
            "mmproj": files.mmproj or "none",
            "name": files.name,
            "quant": None,
        }
        flags |= {"api_key": self._api_key, "questions": self._questions}
        # A worker finds a calibration file in the model's directory by itself.
        if files.calibration and files.calibration.parent != files.model.parent:
            flags["calibration"] = flags["calibration"] or files.calibration
        async with asyncio.TaskGroup() as group:
            for worker in self.workers:
                worker_flags: dict[str, Any] = {"worker": (worker.index, len(self.workers))}
                if worker.device == CPU:
                    worker_flags["gpu_layers"] = 0  # no environment variable hides a Metal device
                group.create_task(worker.supervise(flags | worker_flags, self._check_fingerprint))

    def _check_fingerprint(self, fingerprint: str) -> None:
        """Raise JevError if a worker's model fingerprint differs from the first one reported."""
        self._fingerprint = self._fingerprint or fingerprint
        if fingerprint != self._fingerprint:
            raise JevError(
                f"the files of {self.model_name} have changed: a worker has fingerprint {fingerprint}, "
                f"but the pool has {self._fingerprint}; restart the server"
            )

    def _resolve_model_in_thread(self) -> Future[ModelFiles]:
        """Resolve the model on a daemon thread, so that a download cannot block exit."""
        future: Future[ModelFiles] = Future()

        def resolve_into_future() -> None:
            future.set_running_or_notify_cancel()
            try:
                future.set_result(resolve_model(self._model, Settings(**self._flags)))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=resolve_into_future, daemon=True).start()
        return future


class _PoolServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, pool: WorkerPool, url: str) -> None:
        super().__init__(config)
        self._pool = pool
        self._url = url
        self._logged_ready = False

    async def on_tick(self, counter: int) -> bool:
        pool = self._pool
        if not self._logged_ready and pool.get_status()[0] == "ok":
            self._logged_ready = True
            worker_count = len(pool.workers)
            log.info("Serving %s on %d workers. The playground is at %s/", pool.model_name, worker_count, self._url)
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if not self._pool.is_stopping:
            self.should_exit = True
            self._pool.stop()
            exit_timer = threading.Timer(SHUTDOWN_TIMEOUT_S, os._exit, [0])
            exit_timer.daemon = True
            exit_timer.start()
        elif sig == signal.SIGINT:
            os._exit(0)


def run_pool(
    listener: socket.socket,
    devices: list[str],
    model: str | None,
    api_key: str | None,
    flags: dict[str, Any],
    questions: dict[str, Any],
    origins: Sequence[str],
) -> None:
    """Serve on `listener` until a signal arrives. `flags` are the fields of `Settings`."""
    pool = WorkerPool(devices, model, api_key, flags, questions)
    # Hide the GPUs from this process: converting a checkpoint to GGUF may load llama.cpp, and must not allocate VRAM.
    os.environ.update(build_device_environments([CPU], {})[0])
    try:
        asyncio.run(_serve_pool(pool, listener, api_key, origins))
    except ExceptionGroup as group:
        raise group.exceptions[0] from None


async def _serve_pool(pool: WorkerPool, listener: socket.socket, api_key: str | None, origins: Sequence[str]) -> None:
    pool_task = asyncio.ensure_future(pool.run())
    server = await asyncio.to_thread(_create_server, pool, listener, api_key, origins)
    pool_task.add_done_callback(lambda _: setattr(server, "should_exit", True))
    await server.serve([listener])
    pool_task.cancel()
    with suppress(asyncio.CancelledError):
        await pool_task


def _create_server(
    pool: WorkerPool, listener: socket.socket, api_key: str | None, origins: Sequence[str]
) -> _PoolServer:
    from jev_gguf.workers.proxy import Proxy  # imported while the workers load

    app = Proxy(pool.workers, pool.transport, pool.get_status).create_app(api_key, origins)
    return _PoolServer(uvicorn_config.create_config(app), pool, uvicorn_config.get_base_url(listener))
