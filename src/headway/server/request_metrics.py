"""The histograms of requests' times and lengths, as vLLM names and defines them."""

from itertools import chain

from prometheus_client import CollectorRegistry, Histogram

from headway.core.sequence import Finish, Sequence
from headway.scheduler.scheduler import Scheduler

_GAPS = (0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 1, 2.5, 10)
_WAITS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_LENGTHS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))


class RequestHistograms:
    def __init__(self, model: str, registry: CollectorRegistry, scheduler: Scheduler) -> None:
        def add(name: str, text: str, buckets: tuple[float, ...] = _WAITS) -> Histogram:
            family = Histogram(
                f"vllm:{name}", text, ["model_name"], buckets=buckets, registry=registry
            )
            return family.labels(model)

        self.queue_time = add("request_queue_time_seconds", "From arrival to leaving the queue.")
        self.first_token = add("time_to_first_token_seconds", "From arrival to first token.")
        self.gaps = add("inter_token_latency_seconds", "Between a reply's tokens.", _GAPS)
        self._whole = add("e2e_request_latency_seconds", "From arrival to last token.")
        self._prefill = add("request_prefill_time_seconds", "From the queue to the first token.")
        self._decode = add("request_decode_time_seconds", "From first token to last.")
        self._inference = add("request_inference_time_seconds", "From the queue to the last token.")
        self._pace = add("request_time_per_output_token_seconds", "A reply's mean gap.", _GAPS)
        self._prompts = add("request_prompt_tokens", "Tokens in a prompt.", _LENGTHS)
        self._replies = add("request_generation_tokens", "Tokens in a reply.", _LENGTHS)
        self._longest = add(
            "request_max_num_generation_tokens", "Tokens in a prompt's longest reply.", _LENGTHS
        )
        self._scheduler = scheduler
        # For each prompt that has some choices done and some not.
        self._longest_so_far: dict[int, int] = {}

    def observe_finish(self, sequence: Sequence) -> None:
        prompt = id(sequence.request.prompt)
        longest = self._longest_so_far.pop(prompt, None)
        if sequence.finish in (Finish.STOP, Finish.LENGTH):
            self._observe_whole(sequence)
            longest = max(longest or 0, sequence.reply_length)
        if longest is None:
            return
        if sequence.params.n > 1 and self._has_live_choice(prompt):
            self._longest_so_far[prompt] = longest
        else:
            self._longest.observe(longest)

    def _observe_whole(self, sequence: Sequence) -> None:
        ended = sequence.finished_at or sequence.arrived_at
        started, first_token = sequence.started_at or ended, sequence.first_token_at or ended
        self._whole.observe(ended - sequence.arrived_at)
        self._prefill.observe(first_token - started)
        self._decode.observe(ended - first_token)
        self._inference.observe(ended - started)
        gaps = sequence.reply_length - 1
        self._pace.observe((ended - first_token) / gaps if gaps > 0 else 0)
        self._prompts.observe(sequence.prompt_length)
        self._replies.observe(sequence.reply_length)

    def _has_live_choice(self, prompt: int) -> bool:
        scheduler = self._scheduler
        live = chain(scheduler.running, scheduler.preempted, scheduler.waiting)
        return any(id(each.request.prompt) == prompt for each in live)
