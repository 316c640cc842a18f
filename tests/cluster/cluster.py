"""Runs the commands in docs/cluster.md, with deploy/ray-serve.yaml, on two nodes."""

import contextlib
import dataclasses
import secrets
import time

import httpx2
import yaml

from tests.cluster.nodes import HEAD_ADDRESS, Node, start_nodes
from tests.docs.markdown import extract_code_blocks
from tests.helpers import NOUL, REPOSITORY_ROOT, wait_until

URL = "http://127.0.0.1:8080"  # in the head node's network namespace
API_KEY = "key-7d20"
ORIGIN = "https://app.example"
MAX_QUEUE = 16
COMMON_COMMANDS, HEAD_COMMANDS, WORKER_COMMANDS = extract_code_blocks("docs/cluster.md", "sh")


@dataclasses.dataclass
class Cluster:
    head: Node
    worker: Node
    client: httpx2.Client

    def get_health(self):
        with contextlib.suppress(httpx2.TransportError, ValueError):  # Ray returns plain text until it has a route
            return self.client.get("/health").json()
        return {}

    def read_log(self):
        paths = self.head.directory.glob("ray/session_latest/logs/serve/controller_[0-9]*.log")
        return "".join(path.read_text(encoding="utf-8") for path in paths)

    def has_health(self, **expected_fields):
        time.sleep(0.5)  # each poll adds load on Ray's controller
        assert "Deploying app 'jev-gguf' failed" not in (log := self.read_log()), log
        return expected_fields.items() <= self.get_health().items()

    def wait_for_health(self, **expected_fields):
        wait_until(lambda: self.has_health(**expected_fields), 600)

    def write_config(self, model, max_replicas=2, **overrides):
        """Write deploy/ray-serve.yaml, modified for one CPU replica per node and autoscaling delays of seconds."""
        config = yaml.safe_load((REPOSITORY_ROOT / "deploy/ray-serve.yaml").read_text(encoding="utf-8"))
        (application,) = config["applications"]
        application.update(overrides)
        questions_path = self.head.directory / "questions.yaml"
        questions_path.write_text(yaml.safe_dump(NOUL))
        application["args"].update(
            model=str(model), max_queue=MAX_QUEUE, origins=[ORIGIN], questions=str(questions_path)
        )
        (replica,) = application["deployments"]
        replica["ray_actor_options"].update(num_gpus=0, num_cpus=0.6)
        scaling = replica["autoscaling_config"]
        scaling.update(max_replicas=max_replicas, target_ongoing_requests=0.5, look_back_period_s=11, upscale_delay_s=1)
        # The last replica must survive the idle period in which every client is waiting on a lost node.
        scaling.update(downscale_delay_s=5, downscale_to_zero_delay_s=20)
        (self.head.directory / "deploy").mkdir(exist_ok=True)
        (self.head.directory / "deploy/ray-serve.yaml").write_text(yaml.safe_dump(config))

    def deploy(self, model, **overrides):
        self.write_config(model, max_replicas=1, **overrides)  # so that Ray keeps no replica of the old version
        self.head.run(HEAD_COMMANDS.splitlines()[-1])


@contextlib.contextmanager
def run_cluster(model):
    env = {
        "HEAD": HEAD_ADDRESS,
        "RAY_AUTH_TOKEN": secrets.token_hex(),
        "JEV_API_KEY": API_KEY,
        "PYTHONPATH": REPOSITORY_ROOT,
        "RAY_SERVE_HANDLE_AUTOSCALING_METRIC_PUSH_INTERVAL_S": 1,
        "RAY_SERVE_REPLICA_AUTOSCALING_METRIC_PUSH_INTERVAL_S": 1,
    }
    with (
        start_nodes(env) as (head, worker),
        httpx2.Client(
            base_url=URL, headers={"Authorization": f"Bearer {API_KEY}"}, timeout=300, trust_env=False
        ) as client,
    ):
        cluster = Cluster(head, worker, client)
        cluster.write_config(model)
        limited_start_command = "ray start --num-cpus 1 --object-store-memory 300000000"
        for node, commands in ((head, HEAD_COMMANDS), (worker, WORKER_COMMANDS)):
            node.run(COMMON_COMMANDS + commands.replace("ray start", limited_start_command))
        cluster.wait_for_health(status="ok")
        yield cluster
