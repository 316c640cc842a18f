"""A short GPU validation run: check accuracy and memory use, compare throughput, and sweep settings.

It needs no network, starts no new load test after seven minutes, and writes a report to paste into a bug report.
"""

import contextlib
import itertools
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import click
import httpx2

from bench.gpu.checks import list_gpu_names, measure_drift, measure_memory
from bench.gpu.rpc_device import emulate_gpus, run_in_subprocess
from bench.harness import report
from bench.harness.measurement import LoadResult, measure_load
from bench.harness.random_model import RESULTS_DIRECTORY, ensure_llama_server_copy, ensure_random_model
from bench.harness.servers import ServerConfig, configure_baseline_servers, configure_jev_server, configure_llama_server
from bench.harness.workloads import MODALITIES, RequestGenerator
from jev_gguf.models import resolve_model
from jev_gguf.placement.capacity import GIB, MARGIN_BYTES
from jev_gguf.settings import Settings

TIME_BUDGET_S = 7 * 60
CLIENT_COUNTS = (1, 8, 64)
# Flag sets for the settings sweep. Each is measured with 64 clients and compared with the default settings.
FLAG_SETS = ("--batch-size 512", "--batch-size 4096 --sequences 64", "--sequences 8", "--head full", "--kv-cache q8_0")


@dataclass
class GpuBenchmark:
    size: str  # of the random-weight model: "0.8b" or "tiny"
    llama_server_path: str | None
    baselines: list[ServerConfig]  # the --command and --url servers, which load their own weights
    image_field: str  # the request field in which `baselines` accept images
    duration_s: float  # of each load test
    environment: dict[str, str]  # extra environment variables for every subprocess
    start_time: float  # from `time.monotonic()`
    failures: list[str] = field(default_factory=list)
    skipped_load_test_count: int = 0  # not started, because `TIME_BUDGET_S` had elapsed

    def describe_machine(self) -> str:
        command = [sys.executable, "-m", "jev_gguf", "doctor"]
        doctor = subprocess.run(command, env=os.environ | self.environment, capture_output=True, text=True)
        return f"```text\n{doctor.stdout}{doctor.stderr}```"

    def check_accuracy(self) -> str:
        f32_model, q8_model = ensure_random_model("tiny", "f32"), ensure_random_model("tiny")
        results = run_in_subprocess(self.environment, measure_drift, f32_model, q8_model)
        rows = [["Drift from the CPU at f32, on the tiny random-weight model", "Measured", "Tolerance"]]
        for name, drift, tolerance in results:
            rows.append([name, f"{drift:.4f}", f"{tolerance:.4f}"])
            if not drift <= tolerance:
                self.failures.append(f"drift exceeds the tolerance ({name})")
        return report.format_table(rows)

    def check_memory(self) -> str:
        usage = run_in_subprocess(self.environment, measure_memory, ensure_random_model(self.size))
        # The planner leaves `MARGIN_BYTES` free. Allow half for estimation error; the rest is for the driver context.
        if usage.post_inference_bytes > usage.estimated_bytes + MARGIN_BYTES / 2:
            self.failures.append("GPU memory use exceeds the estimate")
        sizes = usage.estimated_bytes, usage.post_load_bytes, usage.post_inference_bytes
        header = ["Estimated (MiB)", "After loading", "After full batches and a large image"]
        table = report.format_table([header, [f"{size / 2**20:.0f}" for size in sizes]])
        summary = f"The {self.size} random-weight model loaded in {usage.load_s:.1f} s: {usage.placement_summary}."
        return f"{summary}\n\n{table}"

    def compare_throughput(self) -> str:
        files = resolve_model(ensure_random_model(self.size), Settings())
        server_configs = [(self._configure_jev_server(), "images")]
        if self.llama_server_path:
            flags = "-c", "32768", "-ngl", "999", "-ub", "2048"
            baseline = configure_llama_server(
                self.llama_server_path, ensure_llama_server_copy(files.model), files.mmproj, 16, *flags
            )
            server_configs.append((baseline, "images"))
        server_configs += [(baseline, self.image_field) for baseline in self.baselines]
        scenarios = list(itertools.product(MODALITIES, CLIENT_COUNTS))
        results: dict[str, dict[str, LoadResult | str]] = {}
        for server_config, image_field in server_configs:
            load_results = self._run_load_tests(server_config, image_field, scenarios)
            for (modality, client_count), result in zip(scenarios, load_results, strict=True):
                results.setdefault(f"{modality}, concurrency {client_count}", {})[server_config.name] = result
        return report.format_load_report(results)

    def sweep_settings(self) -> str:
        results: dict[str, dict[str, LoadResult | str]] = {}
        for flags in ("", *FLAG_SETS):
            (result,) = self._run_load_tests(self._configure_jev_server(flags), "images", [("mixed", 64)])
            results[flags or "default"] = {"jev-gguf": result}
        return report.format_load_report(results)

    def format_summary(self) -> str:
        """Return the report's last line: the elapsed time, the failures, and the number of skipped load tests."""
        failures = "; ".join(self.failures) or "none"
        summary = f"Elapsed: {time.monotonic() - self.start_time:.0f} s. Failures: {failures}."
        if self.skipped_load_test_count:
            summary += f" Load tests skipped: {self.skipped_load_test_count} (out of time after {TIME_BUDGET_S} s)."
        return summary

    def _configure_jev_server(self, flags: str = "") -> ServerConfig:
        files = resolve_model(ensure_random_model(self.size), Settings())
        return configure_jev_server(files.model, "--mmproj", str(files.mmproj), *shlex.split(flags))

    def _run_load_tests(
        self, server_config: ServerConfig, image_field: str, scenarios: list[tuple[str, int]]
    ) -> list[LoadResult | str]:
        """Return a result or a status string for each (modality, client count) in `scenarios`.

        All scenarios run on one server process, because a baseline server can take a minute to load.
        """
        if self._is_time_budget_exceeded():
            self.skipped_load_test_count += len(scenarios)
            return ["out of time"] * len(scenarios)
        results: list[LoadResult | str] = []
        # The seed is random, because a running server may have cached a previous run's requests.
        generator = RequestGenerator(os.urandom(8).hex(), image_field)
        try:
            with replace(server_config, environment=self.environment).start() as server:
                for modality, client_count in scenarios:
                    if self._is_time_budget_exceeded():
                        self.skipped_load_test_count += 1
                        results.append("out of time")
                    else:
                        results.append(measure_load(server, generator, modality, client_count, self.duration_s))
        except (RuntimeError, OSError, httpx2.TransportError) as error:
            name = shlex.join(server_config.command) or server_config.name
            self.failures.append(f"{name}: {(str(error).strip() or repr(error)).splitlines()[-1]}")
        if "failed" in results and server_config.name == "jev-gguf":
            self.failures.append("jev-gguf failed a request under load")
        return results + ["not running"] * (len(scenarios) - len(results))

    def _is_time_budget_exceeded(self) -> bool:
        return time.monotonic() - self.start_time > TIME_BUDGET_S


@click.command(help=__doc__)
@click.option(
    "--llama-server", "llama_server_path", metavar="PROGRAM", help="Compare with this llama-server on the same weights."
)
@click.option("--command", "commands", multiple=True, help="Command that starts a baseline server on {port}.")
@click.option("--url", "urls", multiple=True, help="URL of a running baseline server.")
@click.option(
    "--dialect",
    "image_field",
    type=click.Choice(["images", "media"]),
    default="media",
    help="Request field in which the --command and --url servers accept images.",
)
@click.option(
    "--rehearse",
    "emulate_gpu",
    is_flag=True,
    help="Run without a GPU, on ggml's RPC backend with the tiny random-weight model.",
)
@click.option(
    "--seconds", type=click.FloatRange(0, min_open=True), default=4, show_default=True, help="Duration of a load test."
)
@click.option(
    "--out", "output_path", type=click.Path(dir_okay=False, path_type=Path), default=RESULTS_DIRECTORY / "gpu-report.md"
)
def main(
    llama_server_path: str | None,
    commands: tuple[str, ...],
    urls: tuple[str, ...],
    image_field: str,
    emulate_gpu: bool,
    seconds: float,
    output_path: Path,
) -> None:
    start_time = time.monotonic()
    with emulate_gpus(8 * GIB, threads=2) if emulate_gpu else contextlib.nullcontext() as gpus:
        size, environment = ("tiny", gpus.environment) if gpus else ("0.8b", {})
        baselines = configure_baseline_servers(commands, urls)
        benchmark = GpuBenchmark(size, llama_server_path, baselines, image_field, seconds, environment, start_time)
        if not run_in_subprocess(benchmark.environment, list_gpu_names):
            raise click.ClickException("this llama.cpp build detects no GPU; run `jev-gguf doctor` for the cause")
        output_path.parent.mkdir(parents=True, exist_ok=True)
        output_path.write_text("")

        def append_to_report(text: str) -> None:
            """Write `text` immediately, so that an interrupted run leaves a partial report."""
            click.echo(text + "\n")
            with output_path.open("a", encoding="utf-8") as file:
                file.write(text.replace(str(Path.home()), "~") + "\n\n")

        device = "a GPU emulated on the CPU: timings are not meaningful" if emulate_gpu else "a GPU"
        append_to_report(f"# jev-gguf on {device}")
        sections: dict[str, Callable[[], str]] = {
            "Machine": benchmark.describe_machine,
            "Accuracy": benchmark.check_accuracy,
            "Memory": benchmark.check_memory,
            "Throughput": benchmark.compare_throughput,
            "Settings": benchmark.sweep_settings,
        }
        for heading, run_section in sections.items():
            try:
                text = run_section()
            except Exception as error:  # report the failure, and continue with the remaining sections
                benchmark.failures.append(f"the {heading} section failed")
                text = f"Failed: {error!r}"
            append_to_report(f"## {heading}\n\n{text}")
        append_to_report(benchmark.format_summary())
    if benchmark.failures:
        raise click.ClickException(f"some checks failed; see the report in {output_path}")


if __name__ == "__main__":
    main()
