"""Worker process entry point: read the flags from stdin as JSON, print the listening port to stdout, and serve."""

import json
import logging
import os
import signal
import sys
import threading

from jev_gguf.api.launch import bind_socket, serve_model


def _exit_with_parent() -> None:
    """Exit on EOF from stdin. The OS closes that pipe when the parent exits for any reason, including SIGKILL."""
    while os.read(0, 1):
        pass
    os._exit(1)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C goes to the process group; the parent coordinates shutdown
    line = sys.stdin.buffer.readline()
    if not line:
        return
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    flags = json.loads(line)
    worker_index, worker_count = flags.pop("worker")

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"Worker {worker_index}: %(message)s"))
    logging.getLogger("jev_gguf").addHandler(handler)
    logging.getLogger("jev_gguf").setLevel(logging.INFO)
    logging.getLogger("jev_gguf.api.http.server").setLevel(logging.WARNING)  # it would log this internal port

    listener = bind_socket("127.0.0.1", 0)
    print(listener.getsockname()[1], flush=True)
    os.dup2(2, 1)  # redirect stdout to stderr, because the parent reads nothing after the port

    from jev_gguf.llama.backend import count_physical_cores

    cores_per_worker, remainder = divmod(count_physical_cores(), worker_count)
    default_threads = max(cores_per_worker + 1 if worker_index < remainder else cores_per_worker, 1)
    flags["threads"] = flags["threads"] or default_threads
    flags["media_hosts"] = tuple(flags["media_hosts"])
    model, api_key, questions = map(flags.pop, ("model", "api_key", "questions"))
    serve_model(listener, model, api_key, flags, questions)


if __name__ == "__main__":
    main()
