"""Two nodes on this machine, each in a network namespace whose only link connects to the other."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.helpers import build_environment, wait_until

HEAD_ADDRESS, WORKER_ADDRESS = "192.0.2.1", "192.0.2.2"  # reserved for documentation


def run_ip_command(*args):
    subprocess.run(["ip", *args], check=True)


class Node:
    """A shell that is PID 1 of a PID namespace, so all of its descendants exit with it. It exits when stdin closes."""

    def __init__(self, namespace, address, directory, env):
        self.namespace, self.directory, self._log_path = namespace, directory, directory / "shell.log"
        directory.mkdir()
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        env = build_environment(env | {"HOME": directory, "RAY_TMPDIR": directory, "PATH": path})
        netns_command = ["ip", "netns", "exec", namespace]
        unshare_command = ["unshare", "--pid", "--kill-child", "--mount-proc", "--uts"]
        with self._log_path.open("w") as log:
            self._process = subprocess.Popen(
                [*netns_command, *unshare_command, "bash", "-e"],
                cwd=directory,
                env=env,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
        self.run(f"hostname {address}")  # without a default route, Ray derives its address from the hostname

    def run(self, commands):
        sentinel_path = self.directory / "finished"
        sentinel_path.unlink(missing_ok=True)
        self._process.stdin.write(f"{{\n{commands}\n}} </dev/null\ntouch finished\n".encode())
        self._process.stdin.flush()
        wait_until(lambda: sentinel_path.exists() or self._process.poll() is not None, 600)
        assert sentinel_path.exists(), self._log_path.read_text()

    def list_replicas(self):
        replicas = []
        for process in psutil.Process(self._process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if "ServeReplica:jev-gguf:Replica" in " ".join(process.cmdline()):
                    replicas.append(process)
        return replicas

    def kill(self):
        """Simulate a power failure: take the link down first, so that no peer sees its connections close."""
        if self._process.poll() is None:
            subprocess.run(["ip", "-n", self.namespace, "link", "set", "link0", "down"], check=False)
            for shell in psutil.Process(self._process.pid).children():
                shell.kill()
            self._process.communicate()


@contextlib.contextmanager
def start_nodes(env):
    """Yield the head and worker nodes, with this thread and those it starts in the head's network namespace."""
    with contextlib.ExitStack() as stack:
        # Not under pytest's temporary directory, whose path is too long for Ray's Unix sockets.
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        namespaces = [f"jev-{os.getpid()}-{role}" for role in ("head", "worker")]
        head_namespace, worker_namespace = namespaces
        for namespace in namespaces:
            run_ip_command("netns", "add", namespace)
            stack.callback(run_ip_command, "netns", "delete", namespace)
        run_ip_command(
            "-n", head_namespace, "link", "add", "link0", "type", "veth", "peer", "link0", "netns", worker_namespace
        )
        nodes = []
        for namespace, address in zip(namespaces, (HEAD_ADDRESS, WORKER_ADDRESS), strict=True):
            run_ip_command("-n", namespace, "address", "add", f"{address}/30", "dev", "link0")
            for link in ("lo", "link0"):
                run_ip_command("-n", namespace, "link", "set", link, "up")
            nodes.append(Node(namespace, address, directory / address[-1], env))
            stack.callback(nodes[-1].kill)
        stack.callback(os.setns, stack.enter_context(Path("/proc/thread-self/ns/net").open()))
        os.setns(stack.enter_context(Path("/run/netns", head_namespace).open()))
        yield nodes
