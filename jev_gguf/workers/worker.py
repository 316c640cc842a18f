"""Supervises and restarts one worker process. All of this module runs on the parent's event loop."""

import asyncio
import json
import logging
import os
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import httpx2

from jev_gguf.common.routing import Upstream
from jev_gguf.errors import JevError

log = logging.getLogger(__name__)
LOADING_POLL_INTERVAL_S, HEALTH_POLL_INTERVAL_S = 0.05, 1.0
HEALTH_TIMEOUT_S, MAX_FAILED_HEALTH_CHECKS = 5.0, 6
INITIAL_BACKOFF_S, MAX_BACKOFF_S = 0.5, 30.0


class Worker:
    def __init__(
        self,
        index: int,
        device: str,
        environment: dict[str, str],
        transport: httpx2.AsyncHTTPTransport,
        api_key: str | None,
    ) -> None:
        self.index = index
        self.device = device
        self.upstream: Upstream | None = None  # set while the worker accepts requests
        self.has_been_ready = False  # stays true across restarts
        self.restart_count = 0
        self._environment = environment
        self._transport = transport
        self._api_key = api_key
        self._process: Process | None = None
        self._is_stopping = False

    def __str__(self) -> str:
        return f"Worker {self.index} (device {self.device})"

    def stop(self) -> None:
        """Send SIGTERM, which lets in-flight requests finish, and disable restarts. Safe in a signal handler."""
        self._is_stopping = True
        if self._process and self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, signal.SIGTERM)

    async def scrape_metrics(self) -> str:
        """Return the worker's /metrics text, or an empty string if it does not respond."""
        response = await self._fetch_url(f"{self.upstream.url}/metrics") if self.upstream else None
        return response.text if response else ""

    async def supervise(self, flags: dict[str, Any], check_fingerprint: Callable[[str], None]) -> None:
        """Start the process, restart it whenever it exits, and kill it on cancellation.

        Raises JevError if the first process exits before it becomes ready. `check_fingerprint` receives each process's
        model fingerprint before that process serves a request, and may raise.
        """
        backoff_s = INITIAL_BACKOFF_S
        while True:
            became_ready, exit_status = await self._run_process(flags, check_fingerprint)
            if self._is_stopping:
                return
            if not self.has_been_ready:
                raise JevError(f"{self} did not start (exit status {exit_status}); see its error message above")
            backoff_s = INITIAL_BACKOFF_S if became_ready else min(2 * backoff_s, MAX_BACKOFF_S)
            log.warning("%s exited with status %d; restarting it in %.1f s.", self, exit_status, backoff_s)
            await asyncio.sleep(backoff_s)
            if self._is_stopping:
                return
            self.restart_count += 1

    async def _run_process(self, flags: dict[str, Any], check_fingerprint: Callable[[str], None]) -> tuple[bool, int]:
        """Run one process until it exits. Return whether it became ready, and its exit status."""
        # -P prevents a jev_gguf directory in the working directory from shadowing the installed package.
        command = (sys.executable, "-P", "-m", "jev_gguf.workers.child")
        process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, env=self._environment)
        self._process = process
        exit_task = asyncio.ensure_future(process.wait())
        monitor_task = asyncio.ensure_future(self._monitor_health(process, check_fingerprint))
        try:
            # The flags contain the API key, so they go through stdin, not argv. The child exits when this pipe closes.
            assert process.stdin
            process.stdin.write(json.dumps(flags, default=str).encode() + b"\n")
            await asyncio.wait((exit_task, monitor_task), return_when=asyncio.FIRST_COMPLETED)
            if monitor_task.done():
                monitor_task.result()
            became_ready = self.upstream is not None
        finally:
            self.upstream = None
            monitor_task.cancel()
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    process.kill()
            exit_status = await exit_task
        return became_ready, exit_status

    async def _monitor_health(self, process: Process, check_fingerprint: Callable[[str], None]) -> None:
        """Set `upstream` once the worker is ready, and return when it exits or fails its health checks."""
        assert process.stdout
        async for line in process.stdout:  # the child prints its port
            if line.strip().isdigit():
                break
        else:
            await process.wait()
            return
        url = f"http://127.0.0.1:{int(line)}"
        while (limits_response := await self._fetch_url(f"{url}/v1/limits")) is None:
            await asyncio.sleep(LOADING_POLL_INTERVAL_S)
        check_fingerprint(limits_response.json()["fingerprint"])
        self.upstream, self.has_been_ready = Upstream(url), True
        log.info("%s is ready.", self)
        failure_count = 0
        # While stopping, failures are ignored: a draining worker reports unhealthy until its requests finish.
        while failure_count < MAX_FAILED_HEALTH_CHECKS or self._is_stopping:
            await asyncio.sleep(HEALTH_POLL_INTERVAL_S)
            failure_count = 0 if await self._fetch_url(f"{url}/health") else failure_count + 1

    async def _fetch_url(self, url: str) -> httpx2.Response | None:
        """GET `url`. Return the response if its status is 200, otherwise None."""
        request = httpx2.Request("GET", url, headers={b"x-api-key": (self._api_key or "").encode()})
        try:
            async with asyncio.timeout(HEALTH_TIMEOUT_S):
                response = await self._transport.handle_async_request(request)
                await response.aread()
        except httpx2.TransportError, TimeoutError:
            return None
        return response if response.status_code == 200 else None
