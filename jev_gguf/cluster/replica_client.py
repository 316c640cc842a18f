"""The gateway's client for the replicas, which wraps Ray's deployment handle."""

import asyncio
from collections.abc import Sequence
from typing import Any

from cachetools.func import ttl_cache
from ray import serve
from ray.exceptions import RayActorError
from ray.serve.exceptions import DeploymentUnavailableError
from starlette.requests import Request
from starlette.responses import Response

from jev_gguf.api.errors import build_health_response
from jev_gguf.errors import UnavailableError

_FORWARDED_SCOPE_KEYS = (
    "type",
    "http_version",
    "method",
    "scheme",
    "path",
    "raw_path",
    "root_path",
    "query_string",
    "headers",
)
_LOAD_FAILURE_MESSAGE = "the model cannot be loaded; see the Ray Serve controller log for the cause"
_POLL_INTERVAL_S = 2
_HEALTH_BY_DEPLOYMENT_STATUS = {"UPDATING": "loading", "UNHEALTHY": "failed", "DEPLOY_FAILED": "failed"}


class ReplicaClient:
    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._get_cached_status = ttl_cache(ttl=0.5)(self._fetch_deployment_status)

    async def get_health(self) -> Response:
        """Report cluster health. Zero replicas can be healthy, because a request starts one and waits for it."""
        deployment, running_count = await asyncio.to_thread(self._get_cached_status)
        status = "ok" if running_count else _HEALTH_BY_DEPLOYMENT_STATUS.get(deployment.status, "ok")
        return build_health_response(status, None, x_replicas=running_count)

    async def forward_request(self, request: Request, body: bytes, routing_keys: Sequence[bytes]) -> Response:
        """Forward the request to the replica that Ray selects by consistent hashing of one routing key.

        `routing_keys` hashes the entire state, then its prefixes at fixed lengths (256, 1024, ...), longest first. The
        longest prefix is used, if there is one. A state that grows by appending thus changes replica only when its
        length quadruples, and states that share only a short prefix are spread over the replicas.
        """
        routing_key = routing_keys[1] if len(routing_keys) > 1 else b"".join(routing_keys)
        scope = {name: request.scope[name] for name in _FORWARDED_SCOPE_KEYS}
        remote_call = self._handle.options(session_id=routing_key.hex()).process_request.remote(scope, body)
        response_future: asyncio.Future[Response] = asyncio.ensure_future(remote_call)
        try:
            # Ray leaves requests pending indefinitely if the model fails to load, so poll the deployment status.
            while True:
                await asyncio.wait([response_future], timeout=_POLL_INTERVAL_S)
                if response_future.done():
                    return response_future.result()
                deployment, running_count = await asyncio.to_thread(self._get_cached_status)
                if not running_count and deployment.status_trigger == "REPLICA_STARTUP_FAILED":
                    raise UnavailableError(_LOAD_FAILURE_MESSAGE)
        except DeploymentUnavailableError:
            raise UnavailableError(_LOAD_FAILURE_MESSAGE) from None
        except RayActorError:
            raise UnavailableError("the replica has stopped; retry shortly") from None
        finally:
            if response_future.cancel():
                remote_call.cancel()

    def _fetch_deployment_status(self) -> tuple[Any, int]:
        """Return the replica deployment's status and its number of running replicas."""
        deployment = serve.status().applications[self._handle.app_name].deployments[self._handle.deployment_name]
        return deployment, deployment.replica_states.get("RUNNING", 0)
