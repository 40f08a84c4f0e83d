"""What `LLM` returns, shaped as vLLM's results are."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from headway.core.step import Output
from headway.text.parts import Call, Splitter
from headway.text.reply import Piece, Reply
from headway.text.tokenizer import Tokenizer

Pooled = TypeVar("Pooled")


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int | None
    """From 1; None for a token outside the alternatives that were asked for."""
    decoded_token: str


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """As JSON."""


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str
    stop_reason: str | int | None
    tool_calls: list[ToolCall] = field(default_factory=list)
    """Those in `text`, if the chat offered tools."""


@dataclass(frozen=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int


@dataclass(frozen=True)
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(frozen=True)
class ScoringOutput:
    score: float


@dataclass(frozen=True)
class PoolingRequestOutput(Generic[Pooled]):
    request_id: str
    outputs: Pooled
    prompt_token_ids: list[int]
    finished: bool = True


def tool_calls(splitter: Splitter, text: str) -> list[ToolCall]:
    calls: dict[Call, str] = {}
    for _, arguments, call in splitter.feed(text, last=True):
        if call:
            calls[call] = calls.get(call, "") + arguments
    return [ToolCall(call.id, call.name, arguments) for call, arguments in calls.items()]


def _logprobs(output: Output, count: int, tokenizer: Tokenizer) -> dict[int, Logprob]:
    ranks = {token: rank for rank, (token, _) in enumerate(output.top, 1)}
    return {
        token: Logprob(logprob, ranks.get(token), tokenizer.token_label(token))
        for token, logprob in [(output.token, output.logprob), *output.top[:count]]
    }


def _completion(
    index: int, reply: Reply, pieces: list[Piece], tokenizer: Tokenizer
) -> CompletionOutput:
    count = reply.sequence.params.logprobs
    outputs = [piece.output for piece in pieces if piece.output]
    return CompletionOutput(
        index=index,
        text="".join(piece.text for piece in pieces),
        token_ids=[output.token for output in outputs],
        cumulative_logprob=None if count is None else sum(output.logprob for output in outputs),
        logprobs=None if count is None else [_logprobs(o, count, tokenizer) for o in outputs],
        finish_reason=str(reply.finish),
        stop_reason=reply.stop_reason,
    )


def request_output(
    request_id: str,
    prompt: str | None,
    choices: list[tuple[Reply, list[Piece]]],
    tokenizer: Tokenizer,
) -> RequestOutput:
    first, _ = choices[0]
    sequence, count = first.sequence, first.sequence.params.prompt_logprobs
    return RequestOutput(
        request_id=request_id,
        prompt=prompt,
        prompt_token_ids=sequence.request.prompt.tolist(),
        prompt_logprobs=None
        if count is None
        else [None, *(_logprobs(o, count, tokenizer) for o in first.scored)],
        outputs=[_completion(i, *choice, tokenizer) for i, choice in enumerate(choices)],
        num_cached_tokens=sequence.cached_tokens,
    )
