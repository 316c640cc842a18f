"""Count the forward passes, graph reuse, padding and snapshots that a GPU would have, using llama.cpp on the CPU.

The scheduler is given a GPU's cost model instead of this machine's, so the counts apply to any GPU with those costs.
"""

import random
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import click

from bench.harness.random_model import ensure_random_model
from bench.harness.report import format_table
from bench.harness.workloads import WARM_UP_REQUEST, Body, RequestGenerator
from jev_gguf import Decider
from jev_gguf.engine.costs import CostModel, Costs
from jev_gguf.inference import engine_factory
from jev_gguf.inference.runtime import Stats

# Estimates, not measurements: a 0.8B model on an RTX 4090, and a 27B model at Q4_K_M on an RTX 3090.
# `snapshot_save_s` and `snapshot_restore_s` are the times to save and restore a snapshot of one sequence's state.
FAST_GPU_COSTS = Costs(
    per_token_s=20e-6, forward_overhead_s=7.5e-3, graph_build_s=5e-3, snapshot_save_s=5e-3, snapshot_restore_s=3e-3
)
SLOW_GPU_COSTS = Costs(
    per_token_s=1e-3, forward_overhead_s=40e-3, graph_build_s=3e-3, snapshot_save_s=30e-3, snapshot_restore_s=20e-3
)


def patch_costs(costs: Costs) -> Any:
    """Return a mock patch under which a model loaded with `policy="batched"` uses `costs` and skips profiling."""
    return mock.patch.object(engine_factory, "create_cost_model", lambda *_: CostModel(costs))


def load_with_costs(model: Path, costs: Costs, **settings: Any) -> Decider:
    with patch_costs(costs):
        return Decider(model, policy="batched", threads=1, **settings)


def measure_counter_deltas(decider: Decider, bodies: Sequence[Body], client_count: int = 1) -> Stats:
    """Send `bodies` from closed-loop clients, and return the increase of each counter."""
    stats_before = decider.pipeline.get_stats()
    with ThreadPoolExecutor(client_count) as pool:
        list(pool.map(lambda body: decider.submit(body).result(), bodies))
    stats_after = decider.pipeline.get_stats()
    return Stats(*(after - before for after, before in zip(stats_after, stats_before, strict=True)))


@click.command(help=__doc__)
def main() -> None:
    rng, generator = random.Random(0), RequestGenerator("passes")

    def make_text_factory(question_count: int) -> Callable[[], Body]:
        return lambda: generator.make_text_request(generator.generate_text(rng.randint(5, 90)), question_count)

    # name -> (client count, request count, request factory)
    scenarios: dict[str, tuple[int, int, Callable[[], Body]]] = {
        "5 to 90 words, 1 client": (1, 100, make_text_factory(1)),
        "5 to 90 words, 64 clients": (64, 1280, make_text_factory(1)),
        "5 to 90 words and three questions, 64 clients": (64, 256, make_text_factory(3)),
        "One image, 1 client": (1, 20, lambda: generator.make_load_request("image")),
        "Four frames, 1 client": (1, 20, lambda: generator.make_load_request("video")),
        "Five questions on 100 to 300 words, 1 client": (1, 20, lambda: generator.make_load_request("questions")),
    }
    rows = [["Requests", "GPU", "Passes per request", "Graphs reused", "Padding", "Snapshots per request"]]
    for name, (client_count, request_count, make_request) in scenarios.items():
        for gpu_name, costs in ("fast", FAST_GPU_COSTS), ("slow", SLOW_GPU_COSTS):
            with load_with_costs(ensure_random_model("tiny"), costs) as decider:
                decider.submit(WARM_UP_REQUEST).result()
                deltas = measure_counter_deltas(decider, [make_request() for _ in range(request_count)], client_count)
            row = [
                name,
                gpu_name,
                f"{deltas.forward_passes / request_count:.2f}",
                f"{deltas.graphs_reused / deltas.forward_passes:.0%}",
                f"{deltas.padding_tokens / deltas.tokens_computed:.0%}",
                f"{deltas.snapshots_saved / request_count:.2f}",
            ]
            rows.append(row)
    click.echo(format_table(rows))


if __name__ == "__main__":
    main()
