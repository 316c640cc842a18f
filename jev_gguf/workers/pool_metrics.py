"""The pool's /metrics. Series are labeled by worker, not summed: a sum would decrease when a worker restarts."""

from collections import Counter
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from starlette.responses import Response

from jev_gguf.api.metrics import build_metrics_response
from jev_gguf.workers.worker import Worker


class PoolMetrics(Collector):
    def __init__(self, workers: Sequence[Worker]) -> None:
        self._workers = workers
        self._worker_metrics: Sequence[str] = ()
        self._error_counts: Counter[int] = Counter()
        self.registry = CollectorRegistry()
        self.registry.register(self)

    def record_response(self, route: str, status_code: int, duration_s: float) -> None:
        """Count an error response that the parent process generated without forwarding the request."""
        if status_code >= 400:
            self._error_counts[status_code] += 1

    def build_response(self, worker_metrics: Sequence[str]) -> Response:
        """Build the merged response. `worker_metrics` holds each worker's /metrics text, in worker order."""
        self._worker_metrics = worker_metrics
        return build_metrics_response(self.registry)

    def collect(self) -> Iterator[Metric]:
        up_gauge = GaugeMetricFamily("jev_worker_up", "Whether a worker accepts requests.", labels=["worker", "device"])
        restart_counter = CounterMetricFamily("jev_worker_restarts", "Times a worker was restarted.", labels=["worker"])
        for worker in self._workers:
            up_gauge.add_metric([str(worker.index), worker.device], worker.upstream is not None)
            restart_counter.add_metric([str(worker.index)], worker.restart_count)
        request_counter = CounterMetricFamily("jev_requests", "Responses sent.", labels=["route", "status", "worker"])
        for status, count in self._error_counts.items():
            request_counter.add_metric(["other", str(status), "none"], count)
        merged_families: dict[str, Metric] = {request_counter.name: request_counter}
        for index, metrics_text in enumerate(self._worker_metrics):
            for family in text_string_to_metric_families(metrics_text):
                target = merged_families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                target.samples += [
                    sample._replace(labels=sample.labels | {"worker": str(index)}) for sample in family.samples
                ]
        yield from (up_gauge, restart_counter, *merged_families.values())
