"""Formats benchmark results as Markdown tables and text bar charts."""

from collections.abc import Mapping, Sequence
from statistics import geometric_mean, median

from bench.harness.measurement import LoadResult, WorkloadTiming

BAR_WIDTH = 48
type WorkloadTimings = Mapping[str, Mapping[str, list[WorkloadTiming]]]  # workload -> server -> runs
type LoadResults = Mapping[str, Mapping[str, LoadResult | str]]  # scenario -> server -> result


def format_table(rows: Sequence[Sequence[str]]) -> str:
    lines = [rows[0], ["---", *["--:"] * (len(rows[0]) - 1)], *rows[1:]]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def format_chart(heading: str, groups: Mapping[str, Mapping[str, float]]) -> str:
    lines, label_width = [heading], max(map(len, groups), default=0) + 2
    for group, values in groups.items():
        for index, (name, value) in enumerate(values.items()):
            bar = "#" * max(1, round(BAR_WIDTH * value / max(values.values())))
            lines.append(f"{'' if index else group:<{label_width}}{name:<22}{bar} {value:.2f}")
    return "\n".join(["```text", *lines, "```"])


def format_workload_report(timings: WorkloadTimings, min_tokens: Mapping[str, int]) -> str:
    """Format the workload table, comparing the first server with the fastest other server on each workload."""
    median_seconds = {
        workload: {name: median(timing.seconds for timing in runs) for name, runs in by_server.items()}
        for workload, by_server in timings.items()
    }
    primary, *baselines = server_names = list(next(iter(timings.values())))
    rows, speedups = [["Workload", "Minimum tokens", *server_names, "Speedup"]], []
    for workload, by_server in timings.items():
        seconds = median_seconds[workload]
        row = [workload, str(min_tokens.get(workload, ""))]
        for name in server_names:
            tokens_computed = _format_median([timing.tokens_computed for timing in by_server[name]], ".0f")
            row.append(f"{seconds[name]:.2f} s, {tokens_computed}")
        if baselines:
            speedups.append(min(seconds[baseline] for baseline in baselines) / seconds[primary])
        rows.append([*row, f"{speedups[-1]:.2f}x" if baselines else ""])
    if baselines:
        rows.append(["Geometric mean", *[""] * (len(server_names) + 1), f"{geometric_mean(speedups):.2f}x"])

    startup_cells, first_response_cells, peak_rss_cells = [], [], []
    for name in server_names:
        runs = [timing for by_server in timings.values() for timing in by_server[name]]
        startup_cells.append(_format_median([timing.startup_s for timing in runs], ".2f"))
        first_response_cells.append(_format_median([timing.first_response_s for timing in runs], ".2f"))
        peak_rss_bytes = max(timing.peak_rss_bytes or 0 for timing in runs)
        peak_rss_cells.append(f"{peak_rss_bytes / 2**20:.0f}" if peak_rss_bytes else "?")
    rows.append(["Ready after (s)", "", *startup_cells, ""])
    rows.append(["First answer after (s)", "", *first_response_cells, ""])
    rows.append(["Peak memory (MiB)", "", *peak_rss_cells, ""])
    note = "Each cell is the median time, then the tokens computed."
    return f"{note}\n\n{format_table(rows)}\n\n{format_chart('Seconds (shorter is better)', median_seconds)}"


def format_load_report(results: LoadResults) -> str:
    def format_result(result: LoadResult | str) -> str:
        if isinstance(result, str):
            return result
        return f"{result.requests_per_s:.2f} / {result.p50_ms:.0f} / {result.p99_ms:.0f}"

    rows = [
        ["Load", *next(iter(results.values()))],
        *([scenario, *map(format_result, by_server.values())] for scenario, by_server in results.items()),
    ]
    throughputs = {
        scenario: {name: result.requests_per_s for name, result in by_server.items() if isinstance(result, LoadResult)}
        for scenario, by_server in results.items()
    }
    note = "Each cell is requests/s, P50 ms and P99 ms; n/a means that fewer than two requests per client completed."
    chart = format_chart("Requests per second (higher is better)", throughputs)
    return "\n\n".join([note, format_table(rows), format_counter_table(results), chart])


def format_counter_table(results: LoadResults) -> str:
    """Format jev-gguf's engine counters per request, for each load scenario."""
    rows = [["Load", "Server", "Passes per request", "Graphs reused", "Padding", "Snapshots saved", "Restored"]]
    for scenario, by_server in results.items():
        for name, result in by_server.items():
            if isinstance(result, LoadResult) and "forward_passes" in (deltas := result.counter_deltas):
                row = [
                    scenario,
                    name,
                    f"{deltas['forward_passes'] / result.request_count:.2f}",
                    f"{deltas['graphs_reused'] / deltas['forward_passes']:.0%}",
                    f"{deltas['padding_tokens'] / deltas['tokens_computed']:.0%}",
                    f"{deltas['snapshots_saved'] / result.request_count:.2f}",
                    f"{deltas['snapshots_restored'] / result.request_count:.2f}",
                ]
                rows.append(row)
    return format_table(rows)


def _format_median(values: list[float | None], format_spec: str) -> str:
    available_values = [value for value in values if value is not None]
    return format(median(available_values), format_spec) if available_values else "?"
