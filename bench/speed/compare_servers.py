"""Compare the latency and throughput of /v1/systemone servers over HTTP.

With no options, it generates a random-weight model with OneJev 0.8B's architecture and measures jev-gguf on it.
"""

import itertools
import os
import platform
import shlex
import sys
from statistics import median

import click

from bench.harness import report
from bench.harness.measurement import LoadResult, WorkloadTiming, measure_load, time_workload
from bench.harness.min_tokens import count_min_tokens_by_workload
from bench.harness.random_model import ensure_llama_server_copy, ensure_random_model
from bench.harness.servers import configure_baseline_servers, configure_jev_server, configure_llama_server
from bench.harness.workloads import MODALITIES, RequestGenerator, Workload
from jev_gguf import __version__
from jev_gguf.llama import backend, devices
from jev_gguf.models import resolve_model
from jev_gguf.settings import Settings

CLIENT_COUNTS = (1, 8, 64)


@click.command(help=__doc__)
@click.option("--model", help="A OneJev-format model, as passed to `jev-gguf serve`.  [default: a random-weight model]")
@click.option("--size", type=click.Choice(["0.8b", "tiny"]), default="0.8b", help="Size of the random-weight model.")
@click.option("--flags", default="", help="Extra flags for jev-gguf serve.")
@click.option(
    "--llama-server", "llama_server_path", metavar="PROGRAM", help="Compare with this llama-server on the same weights."
)
@click.option("--slots", type=int, multiple=True, default=(4, 16), show_default=True, help="llama-server -np values.")
@click.option("--peer-flags", "llama_server_flags", default="", help="Extra flags for llama-server.")
@click.option("--command", "commands", multiple=True, help="Command that starts a baseline server on {port}.")
@click.option(
    "--url",
    "urls",
    multiple=True,
    help="URL of a running server. Without --model or --llama-server, jev-gguf is not started.",
)
@click.option(
    "--dialect",
    "image_field",
    type=click.Choice(["images", "media"]),
    default="images",
    help="Request field for images.",
)
@click.option("--part", type=click.Choice(["workloads", "load"]), help="Run only the workloads or the load tests.")
@click.option("--only", multiple=True, help="Run only this workload or modality; repeatable.")
@click.option("--runs", type=click.IntRange(1), default=3, show_default=True, help="Runs per workload.")
@click.option(
    "--seconds", type=click.FloatRange(0, min_open=True), default=20, show_default=True, help="Duration of a load test."
)
@click.option("--context", type=int, default=16384, show_default=True)
@click.option("--seed", type=int, help="[default: 1, or random with --url, as that server may have cached requests]")
def main(
    model: str | None,
    size: str,
    flags: str,
    llama_server_path: str | None,
    slots: tuple[int, ...],
    llama_server_flags: str,
    commands: tuple[str, ...],
    urls: tuple[str, ...],
    image_field: str,
    part: str | None,
    only: tuple[str, ...],
    runs: int,
    seconds: float,
    context: int,
    seed: int | None,
) -> None:
    if seed is None:
        seed = int.from_bytes(os.urandom(3)) if urls else 1
    server_configs, files, threads = [], None, str(backend.count_physical_cores())
    if model or llama_server_path or not urls:
        files = resolve_model(model or ensure_random_model(size), Settings())
        projector_flags = ["--mmproj", str(files.mmproj)] if files.mmproj else []
        server_configs.append(
            configure_jev_server(files.model, *projector_flags, "--context", str(context), *shlex.split(flags))
        )
        for slot_count in slots if llama_server_path else ():
            common_flags = ["-c", str(context), "-t", threads, *shlex.split(llama_server_flags)]
            model_copy = ensure_llama_server_copy(files.model)
            server_configs.append(
                configure_llama_server(str(llama_server_path), model_copy, files.mmproj, slot_count, *common_flags)
            )
    server_configs += configure_baseline_servers(commands, urls)
    machine = ", ".join([platform.machine(), f"{threads} cores", *(gpu.description for gpu in devices.iter_gpus())])
    click.echo(f"jev-gguf {__version__}; {files.model.name if files else 'no local model'}; {machine}; seed {seed}\n")

    def make_workloads(run: int) -> dict[str, Workload]:
        workloads = RequestGenerator(f"{seed} {run}", image_field).make_workloads()
        return {name: workload for name, workload in workloads.items() if not only or name in only}

    if part != "load" and make_workloads(0):
        timings: dict[str, dict[str, list[WorkloadTiming]]] = {
            name: {server_config.name: [] for server_config in server_configs} for name in make_workloads(0)
        }
        for run in range(runs):
            offset = run % len(server_configs)  # rotate the order between runs
            rotated_configs = server_configs[offset:] + server_configs[:offset]
            for (name, workload), server_config in itertools.product(make_workloads(run).items(), rotated_configs):
                timings[name][server_config.name].append(timing := time_workload(server_config, workload))
                print(f"run {run + 1}, {name}, {server_config.name}: {timing}", file=sys.stderr)
        min_tokens = {}
        if files:
            counts_by_run = [count_min_tokens_by_workload(files.model, make_workloads(run)) for run in range(runs)]
            min_tokens = {name: round(median(counts[name] for counts in counts_by_run)) for name in timings}
        click.echo(report.format_workload_report(timings, min_tokens) + "\n")

    if part != "workloads" and (modalities := [modality for modality in MODALITIES if not only or modality in only]):
        results: dict[str, dict[str, LoadResult | str]] = {}
        for modality, client_count, server_config in itertools.product(modalities, CLIENT_COUNTS, server_configs):
            scenario = f"{modality}, {client_count} client{'s' * (client_count > 1)}"
            generator = RequestGenerator(f"{seed} {scenario}", image_field)
            with server_config.start() as server:
                result = measure_load(server, generator, modality, client_count, seconds)
            results.setdefault(scenario, {})[server_config.name] = result
            print(f"{scenario}, {server_config.name}: {result}", file=sys.stderr)
        click.echo(report.format_load_report(results))


if __name__ == "__main__":
    main()
