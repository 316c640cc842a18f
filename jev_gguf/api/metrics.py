"""Prometheus metrics."""

import functools
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

from jev_gguf.api.http.service import Service
from jev_gguf.schema.answers import Decision

_LATENCY_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)


def build_metrics_response(registry: CollectorRegistry) -> Response:
    return Response(generate_latest(registry), media_type="text/plain; version=0.0.4")


class RequestMetrics:
    """HTTP request metrics, which need no loaded model. The Ray Serve gateway exports only these."""

    def __init__(self, count_open_requests: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        response_counter = Counter("jev_requests", "Responses sent.", ["route", "status"], registry=registry)
        latency_histogram = Histogram(
            "jev_request_seconds", "Response time.", ["route"], registry=registry, buckets=_LATENCY_BUCKETS_S
        )
        gauge = Gauge("jev_requests_open", "Requests being received, queued or computed.", registry=registry)
        gauge.set_function(count_open_requests)
        # `labels()` is slower than the `inc()` or `observe()` that follows it, so its result is cached.
        self._get_response_counter = functools.cache(response_counter.labels)
        self._get_latency_histogram = functools.cache(latency_histogram.labels)

    def record_response(self, route: str, status_code: int, duration_s: float) -> None:
        self._get_response_counter(route, status_code).inc()
        self._get_latency_histogram(route).observe(duration_s)

    async def render_metrics(self) -> Response:
        return build_metrics_response(self.registry)


class Metrics(RequestMetrics, Collector):
    """Adds the metrics of `service`'s model: questions, tokens, caches and memory."""

    def __init__(self, service: Service) -> None:
        super().__init__(lambda: service.loaded_pipeline.queue.in_flight_count if service.loaded_pipeline else 0)
        self._service = service
        question_counter = Counter("jev_questions", "Questions answered.", ["type"], registry=self.registry)
        self._get_question_counter = functools.cache(question_counter.labels)
        self._reused_token_counter = Counter(
            "jev_tokens_reused", "Input tokens that needed no evaluation.", registry=self.registry
        )
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def record_decision(self, decision: Decision) -> None:
        self._reused_token_counter.inc(decision.tokens_reused)
        for answer in decision.answers:
            self._get_question_counter(answer.question.type).inc()

    def collect(self) -> Iterator[Metric]:
        if self._service.loaded_pipeline is None:
            return
        media_decoder = self._service.loaded_pipeline.media_decoder
        reserved_bytes = GaugeMetricFamily("jev_waiting_bytes", "Memory reserved by open requests.", labels=["kind"])
        reserved_bytes.add_metric(["bodies"], self._service.admission.budget.used)
        reserved_bytes.add_metric(["pictures"], media_decoder.budget.used if media_decoder else 0)
        yield reserved_bytes
        stats = self._service.loaded_pipeline.get_stats()
        yield CounterMetricFamily("jev_tokens_computed", "Tokens evaluated, media included.", stats.tokens_computed)
        yield CounterMetricFamily("jev_padding_tokens", "Padding tokens added to batches.", stats.padding_tokens)
        yield CounterMetricFamily("jev_forward_passes", "Graphs that llama.cpp evaluated.", stats.forward_passes)
        yield CounterMetricFamily("jev_graphs_reused", "Forward passes that reused a graph.", stats.graphs_reused)
        yield CounterMetricFamily("jev_snapshots_saved", "Sequences copied to host memory.", stats.snapshots_saved)
        yield CounterMetricFamily(
            "jev_snapshots_restored", "Sequences restored from host memory.", stats.snapshots_restored
        )
        yield CounterMetricFamily("jev_images_encoded", "Vision encoder runs.", stats.images_encoded)
        yield GaugeMetricFamily("jev_sequences_busy", "Sequences in use by pending prompts.", stats.sequences_busy)
        yield GaugeMetricFamily(
            "jev_cache_bytes", "Host memory used by snapshots, prompt outputs and image embeddings.", stats.cache_bytes
        )
