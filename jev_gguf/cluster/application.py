"""The gateway and replica deployments, with their required options. Tunable options are in deploy/ray-serve.yaml."""

import dataclasses
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from ray import serve

from jev_gguf.api.questions_file import load_questions
from jev_gguf.cluster.gateway import Gateway
from jev_gguf.cluster.replica import Replica
from jev_gguf.errors import JevError
from jev_gguf.settings import Settings

_LOGGING_CONFIG = {"enable_access_log": False}  # an access log line may contain request content
_ROUTER_CONFIG = {
    "request_router_class": "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter",
    # With the default of 2, requests that have the same routing key could use only three replicas.
    "request_router_kwargs": {"num_fallback_replicas": 1024},
}
_GATEWAY_ACTOR_OPTIONS = {
    "num_cpus": 0,
    # Run on the head node with Ray's proxy, so that the gateway survives the loss of any other node.
    "resources": {"node:__internal_head__": 0.001},
    # By default Ray skips a replica that takes 0.1 s to report its queue length, but a prefix cache miss on another
    # replica can cost far more.
    "runtime_env": {"env_vars": {"RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1"}},
}


def build(args: dict[str, Any]) -> Any:
    """Build the application. Ray passes the config file's `args`: `Decider`'s arguments, `origins` and `questions`."""
    valid_keys = ["model", "origins", "questions", *(field.name for field in dataclasses.fields(Settings))]
    if unknown_keys := args.keys() - valid_keys:
        raise JevError(f"unknown key {min(unknown_keys)!r} in args; valid keys are {', '.join(valid_keys)}")
    settings = TypeAdapter(Settings).validate_python(args)  # ignores keys that are not fields of Settings
    origins = TypeAdapter(list[str], config={"title": "origins"}).validate_python(args.get("origins", []))
    questions_path = TypeAdapter(Path | None, config={"title": "questions"}).validate_python(args.get("questions"))
    # Read the file once, so that all replicas get the same questions.
    questions = load_questions(questions_path) if questions_path else {}
    replica = serve.deployment(Replica, request_router_config=_ROUTER_CONFIG, logging_config=_LOGGING_CONFIG)
    gateway = serve.deployment(
        serve.ingress()(Gateway),
        ray_actor_options=_GATEWAY_ACTOR_OPTIONS,
        # The gateway enforces max_queue itself. A request queued in Ray's proxy would have no limit on its body size.
        max_ongoing_requests=2**30,
        logging_config=_LOGGING_CONFIG,
    )
    return gateway.bind(replica.bind(args.get("model"), settings, questions), settings.max_queue, origins)
