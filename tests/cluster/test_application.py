"""Tests that need the Ray package but no running cluster."""

import asyncio

import httpx2
import pytest
import yaml
from starlette.responses import JSONResponse

from jev_gguf import JevError
from jev_gguf.settings import Settings
from tests.helpers import REPOSITORY_ROOT

schema = pytest.importorskip("ray.serve.schema", reason="the ray extra is not installed")

from jev_gguf.cluster.application import build  # noqa: E402
from jev_gguf.cluster.gateway import Gateway  # noqa: E402
from jev_gguf.cluster.replica import apply_resource_limits  # noqa: E402
from jev_gguf.cluster.replica_client import ReplicaClient  # noqa: E402


def test_shipped_config_file_is_valid():
    config = yaml.safe_load((REPOSITORY_ROOT / "deploy/ray-serve.yaml").read_text(encoding="utf-8"))
    (application,) = schema.ServeDeploySchema.model_validate(config).applications
    assert application.deployments[0].ray_actor_options.num_gpus == 1
    build(application.args)


@pytest.mark.parametrize(
    ("args", "error_type", "message"),
    [
        ({"cache": "1G"}, JevError, "unknown key 'cache'.*cache_bytes"),
        ({"cache_bytes": "1G"}, ValueError, "cache_bytes"),
        ({"origins": "https://app.example"}, ValueError, "origins"),
        ({"questions": {"q": {}}}, ValueError, "questions"),
        ({"threads": 0}, JevError, "threads must be"),
    ],
)
def test_build_rejects_invalid_args_by_name(args, error_type, message):
    with pytest.raises(error_type, match=message):
        build(args)


def test_replica_settings_respect_ray_resources():
    assert apply_resource_limits({"CPU": 0.5}, Settings(gpu_layers=9)) == Settings(threads=1, gpu_layers=0)
    assert apply_resource_limits({"CPU": 1, "GPU": 1}, Settings()) == Settings(threads=1)
    explicit_settings = Settings(threads=3, gpu_layers=9)
    assert apply_resource_limits({"CPU": 1, "GPU": 1}, explicit_settings) == explicit_settings


def test_gateway_checks_origin_and_routes_cache_scopes_separately(monkeypatch):
    async def echo_request(self, request, body, routing_keys):
        return JSONResponse({"headers": dict(request.headers), "key": routing_keys[0].hex()})

    monkeypatch.setattr(ReplicaClient, "forward_request", echo_request)
    app = Gateway(None, 8, ["http://allowed"]).__serve_build_asgi_app__()

    async def post_decision(headers, **fields):
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://gateway") as client:
            return await client.post("/v1/systemone", json={"state": "late", **fields}, headers=headers)

    async def check_responses():
        assert (await post_decision({"Origin": "http://other", "Sec-Fetch-Site": "cross-site"})).status_code == 403
        allowed = await post_decision({"Origin": "http://allowed", "Sec-Fetch-Site": "cross-site", "x-api-key": "a"})
        assert allowed.json()["headers"].keys() & {"origin", "sec-fetch-site", "x-api-key"} == {"x-api-key"}
        other_responses = [
            await post_decision({}),
            await post_decision({}, cache_salt="a"),
            await post_decision({"x-api-key": "b"}),
        ]
        assert len({response.json()["key"] for response in (allowed, *other_responses)}) == 4
        assert (await post_decision({"x-api-key": "a"})).json()["key"] == allowed.json()["key"]

    asyncio.run(check_responses())
