"""Prometheus metrics, under vLLM's names wherever the meaning is the same."""

import collections
from collections import deque
from collections.abc import Callable
from functools import partial

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Metric,
)

from headway.core.errors import Limit, Overloaded
from headway.core.request import Tenant
from headway.core.sequence import Finish, Sequence
from headway.engine.events import Observer, Step
from headway.engine.headroom import HeadroomMeter
from headway.loader.model import Running
from headway.scheduler.budget import DEFAULT_BUDGET, decode_work
from headway.scheduler.guesses import MOST_GUESSES
from headway.server.errors import KEY_LIMIT, cause_of
from headway.server.request_metrics import RequestHistograms

MAX_USER_LABELS = 64

_BUSY_WINDOW = 10.0
_REASONS = {
    Finish.STOP: "stop",
    Finish.LENGTH: "length",
    Finish.CANCELLED: "abort",
    Finish.ERROR: "error",
}


def got_no_token(sequence: Sequence) -> bool:
    """Whether a sequence that has ended was still waiting for its first token."""
    gave_up = sequence.finish in (Finish.CANCELLED, Finish.REFUSED, Finish.TIMEOUT)
    return gave_up and sequence.first_token_at is None


def queue_time(sequence: Sequence, now: float) -> float:
    return (sequence.started_at or now) - sequence.arrived_at


class RefusalCounter:
    """Its metric goes by the code that the client got, and its totals by the cause."""

    def __init__(self, name: str, text: str, registry: CollectorRegistry) -> None:
        self.metric = Counter(name, text, ["model_name", "cause"], registry=registry)
        self.totals: collections.Counter[str] = collections.Counter()

    def add(self, model: str, cause: str) -> None:
        self.metric.labels(model, Limit.SLOTS if cause == KEY_LIMIT else cause).inc()
        self.totals[cause] += 1


class Metrics(Observer):
    def __init__(self, model: Running, name: str, headroom: HeadroomMeter) -> None:
        self._name = name
        self._engine = model.engine
        self._registry = CollectorRegistry()
        self._recent_steps: deque[tuple[float, float]] = deque()
        self._tenants: dict[Tenant, Counter] = {}
        self._preemptions_seen = 0
        self._add_gauges(model)
        self._add_headroom(headroom)

        self._prompt_tokens = self._counter(
            "vllm:prompt_tokens", "Prompt tokens of requests that began to reply."
        )
        self._reply_tokens = self._counter("vllm:generation_tokens", "Tokens generated.")
        self._preemptions = self._counter("vllm:num_preemptions", "Requests preempted.")
        self._queries = self._counter("vllm:prefix_cache_queries", "Prompt tokens looked up.")
        self._hits = self._counter("vllm:prefix_cache_hits", "Prompt tokens found cached.")
        self._busy = self._counter("headway:executor_busy_seconds", "Time spent running steps.")
        self._steps = self._counter("headway:steps", "Steps run.")
        self._drafts = self._counter("vllm:spec_decode_num_drafts", "Runs of guesses checked.")
        self._guessed = self._counter("vllm:spec_decode_num_draft_tokens", "Guesses checked.")
        self._kept = self._counter("vllm:spec_decode_num_accepted_tokens", "Guesses kept.")
        by_position = self._family(
            "vllm:spec_decode_num_accepted_tokens_per_pos", "Guesses kept, by place.", "position"
        )
        self._kept_at = [by_position.labels(name, place) for place in range(MOST_GUESSES)]
        self._finished = self._family("vllm:request_success", "Requests ended.", "finished_reason")
        self._refusals = RefusalCounter(
            "headway:refusals", "Requests refused or timed out.", self._registry
        )
        self._served = self._family("headway:tenant_tokens", "Tokens computed.", "key", "user")
        for reason in _REASONS.values():
            self._finished.labels(name, reason)
        for limit in Limit:
            self._refusals.metric.labels(name, limit)

        self._histograms = RequestHistograms(name, self._registry, model.engine.scheduler)
        self._late_tokens = self._counter("headway:late_tokens", "Gaps that overran the budget.")
        self._least_budget = model.engine.scheduler.config.itl_budget or DEFAULT_BUDGET

    def collect(self) -> list[Metric]:
        return list(self._registry.collect())

    def refusals(self) -> dict[str, int]:
        return dict(self._refusals.totals)

    def count_refusal(self, cause: str) -> None:
        self._refusals.add(self._name, cause)

    def on_refusal(self, request: list[Sequence], error: Overloaded) -> None:
        self.count_refusal(cause_of(error))

    def on_step(self, step: Step) -> None:
        now, drawn, long_gaps = step.ended_at, 0, []
        served: dict[Tenant, int] = {}
        for sequence, start, end in step.plan:
            served[sequence.tenant] = served.get(sequence.tenant, 0) + end - start
            if end < sequence.length:
                continue
            drawn += end < sequence.request.max_length
            if sequence.last_token_at is None:
                self._observe_first_token(sequence, now)
            else:
                self._histograms.gaps.observe(gap := now - sequence.last_token_at)
                if gap > self._least_budget:
                    long_gaps.append(gap)
        if long_gaps:
            budget = self._gap_budget()
            self._late_tokens.inc(sum(gap > budget for gap in long_gaps))
        for tenant, tokens in served.items():
            self._tenant_counter(tenant).inc(tokens)
        self._reply_tokens.inc(drawn)
        self._steps.inc()
        started_at = step.started_at - step.drafting - step.encoding
        self._busy.inc(now - started_at)
        if new := self._engine.scheduler.preemptions - self._preemptions_seen:
            self._preemptions.inc(new)
            self._preemptions_seen += new
        self._recent_steps.append((started_at, now))
        while self._recent_steps[0][1] < now - _BUSY_WINDOW:
            self._recent_steps.popleft()

    def on_guesses(self, sequence: Sequence, guessed: int, kept: int) -> None:
        self._drafts.inc()
        self._guessed.inc(guessed)
        for counter in (self._kept, self._reply_tokens):
            counter.inc(kept)
        for counter in self._kept_at[:kept]:
            counter.inc()

    def on_finish(self, sequence: Sequence) -> None:
        if got_no_token(sequence):
            self._histograms.queue_time.observe(queue_time(sequence, self._engine.clock()))
        self._histograms.observe_finish(sequence)
        if sequence.finish not in _REASONS:
            error = sequence.error
            self.count_refusal(error.limit if isinstance(error, Overloaded) else "timeout")
            return
        self._finished.labels(self._name, _REASONS[sequence.finish]).inc()

    def _observe_first_token(self, sequence: Sequence, now: float) -> None:
        self._histograms.queue_time.observe(queue_time(sequence, now))
        self._histograms.first_token.observe(now - sequence.arrived_at)
        self._prompt_tokens.inc(sequence.prompt_length)
        if self._engine.scheduler.cache.prefix_caching:
            self._queries.inc(sequence.prompt_length)
            self._hits.inc(sequence.cached_tokens)

    def _tenant_counter(self, tenant: Tenant) -> Counter:
        if tenant not in self._tenants:
            if tenant.user and len(self._tenants) >= MAX_USER_LABELS:
                return self._served.labels(self._name, tenant.key, "(other)")
            self._tenants[tenant] = self._served.labels(self._name, tenant.key, tenant.user)
        return self._tenants[tenant]

    def _gap_budget(self) -> float:
        scheduler = self._engine.scheduler
        return scheduler.budget.itl_budget(decode_work(list(scheduler.running)))

    def _busy_ratio(self) -> float:
        now, current = self._engine.clock(), self._engine.current_step
        spans = [*self._recent_steps.copy(), *([(current.started_at, now)] if current else [])]
        busy = sum(max(0.0, end - max(start, now - _BUSY_WINDOW)) for start, end in spans)
        return min(1.0, busy / _BUSY_WINDOW)

    def _add_gauges(self, model: Running) -> None:
        scheduler = model.engine.scheduler
        pool, config = scheduler.cache.pool, scheduler.config
        unit = model.pool_unit
        readings: list[tuple[str, str, Callable[[], float]]] = [
            ("vllm:num_requests_running", "Requests in a slot.", lambda: len(scheduler.running)),
            (
                "vllm:num_requests_waiting",
                "Requests queued or preempted.",
                lambda: len(scheduler.waiting) + len(scheduler.preempted),
            ),
            (
                "vllm:kv_cache_usage_perc",
                "Share of pages held, 0 to 1.",
                lambda: pool.held / pool.size,
            ),
            (
                "headway:kv_cache_resident_bytes",
                "Pages that cost memory.",
                lambda: pool.resident * unit,
            ),
            ("headway:weight_bytes", "Packed weights.", lambda: model.weight_bytes),
            ("headway:executor_busy_ratio", "Share of the last 10 s in steps.", self._busy_ratio),
            ("headway:itl_budget_seconds", "The longest gap that is aimed for.", self._gap_budget),
            (
                "headway:engine_failed",
                "1 if it is dead or stuck.",
                lambda: bool(model.engine.failure),
            ),
        ]
        for name, text, read in readings:
            self._gauge(name, text).set_function(read)
        binding = Gauge(
            "headway:limit_binding",
            "1 if this keeps requests waiting.",
            ["model_name", "limit"],
            registry=self._registry,
        )
        for limit in (Limit.MEMORY, Limit.SLOTS, Limit.LATENCY):
            binding.labels(self._name, limit).set_function(partial(self._binds, limit))
        self._gauge(
            "vllm:cache_config_info",
            "The cache's settings, as labels.",
            block_size=config.block_size,
            num_gpu_blocks=next(iter(config.most_pages), 0),
            cache_dtype=model.kv_dtype,
            enable_prefix_caching=scheduler.cache.prefix_caching,
        ).set(1)

    def _add_headroom(self, meter: HeadroomMeter) -> None:
        used = self._gauge("headway:capacity_used_ratio", "Recent traffic, of the capacity.")
        used.set_function(lambda: meter.read().used)
        capacity = self._gauge("headway:capacity_requests_per_second", "For recent traffic.")
        capacity.set_function(lambda: meter.read().capacity)
        first = Gauge(
            "headway:limit_binding_first",
            "1 if this would bind first, were the traffic to grow.",
            ["model_name", "limit"],
            registry=self._registry,
        )

        def is_first(limit: Limit) -> float:
            return meter.read().binding is limit

        for limit in Limit:
            first.labels(self._name, limit).set_function(partial(is_first, limit))

    def _binds(self, limit: Limit) -> float:
        return self._engine.scheduler.binding is limit

    def _gauge(self, name: str, text: str, **labels: object) -> Gauge:
        family = Gauge(name, text, ["model_name", *labels], registry=self._registry)
        return family.labels(self._name, *labels.values())

    def _family(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(name, text, ["model_name", *labels], registry=self._registry)

    def _counter(self, name: str, text: str) -> Counter:
        return self._family(name, text).labels(self._name)
