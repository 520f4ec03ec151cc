"""Prometheus metrics. The engine's are read when scraped, so they cost a step nothing."""

from collections.abc import Callable, Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from asyncspec.types.events import Source, Stats

_PREFIX = "asyncspec:"
_SECONDS = [step * 10**power for power in range(-3, 3) for step in (1, 2.5, 5)]
_DRAFTERS = [source for source in get_args(Source) if source != "sampled"]


class PrometheusMetrics:
    def __init__(self, model: str, stats: Callable[[], Stats]) -> None:
        self._model = model
        self.registry = CollectorRegistry()
        self.registry.register(_EngineCollector(model, stats))
        ProcessCollector(registry=self.registry)
        labels = ["model_name", "route", "status"]
        self._requests = Counter(_PREFIX + "requests", "Requests that have ended.", labels, registry=self.registry)
        self.first_token = self._histogram("time_to_first_token_seconds", "From admission to the first token.")
        self.per_token = self._histogram("request_time_per_output_token_seconds", "Mean gap between later tokens.")
        self.latency = self._histogram("e2e_request_latency_seconds", "From admission to the end of the reply.")

    def count(self, route: str, status: int) -> None:
        self._requests.labels(self._model, route, status).inc()

    def _histogram(self, name: str, meaning: str) -> Histogram:
        family = Histogram(_PREFIX + name, meaning, ["model_name"], buckets=_SECONDS, registry=self.registry)
        return family.labels(self._model)


class _EngineCollector(Collector):
    def __init__(self, model: str, stats: Callable[[], Stats]) -> None:
        self._model = model
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        speculation = stats.speculation
        gauges = [
            ("num_requests_running", "Sequences in the batch.", stats.running),
            ("num_requests_waiting", "Sequences in the queue.", stats.waiting),
            ("kv_cache_usage_perc", "Share of the cache in use, 0 to 1.", stats.pages_used / max(stats.pages_total, 1)),
            ("kv_cache_bytes", "Keys and values that requests hold, or the prefix cache.", stats.page_bytes),
            ("state_cache_bytes", "Recurrent states that requests hold, or the prefix cache.", stats.state_bytes),
            ("spec_decode_draft_length", "Recent mean of guesses per sequence and step.", stats.draft_length),
        ]
        counters = [
            ("steps", "Engine steps.", stats.steps),
            ("prompt_tokens", "Prompt tokens.", stats.prompt_tokens),
            ("generation_tokens", "Committed tokens.", stats.generation_tokens),
            ("num_preemptions", "Sequences preempted.", stats.preemptions),
            ("prefix_cache_queries", "Tokens looked up in the prefix cache.", stats.prefix_cache_queries),
            ("prefix_cache_hits", "Tokens found in the prefix cache.", stats.prefix_cache_hits),
            ("spec_decode_num_drafts", "Drafts verified.", speculation.steps),
            ("spec_decode_num_draft_tokens", "Guesses verified.", sum(speculation.drafted.values())),
            ("spec_decode_num_accepted_tokens", "Guesses committed.", sum(speculation.accepted.values())),
        ]
        by_source = [
            ("spec_decode_num_draft_tokens_by_source", "Guesses verified, by source.", speculation.drafted),
            ("spec_decode_num_accepted_tokens_by_source", "Guesses committed, by source.", speculation.accepted),
        ]
        for kind, rows in (GaugeMetricFamily, gauges), (CounterMetricFamily, counters):
            for name, meaning, value in rows:
                family = kind(_PREFIX + name, meaning, labels=["model_name"])
                family.add_metric([self._model], value)
                yield family
        for name, meaning, counts in by_source:
            family = CounterMetricFamily(_PREFIX + name, meaning, labels=["model_name", "source"])
            for source in _DRAFTERS:
                family.add_metric([self._model, source], counts.get(source, 0))
            yield family
