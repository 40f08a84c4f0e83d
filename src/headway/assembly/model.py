"""A loaded model: its engine, and the checks that turn prompts into sequences for it."""

import secrets
from collections.abc import Iterable, Mapping
from collections.abc import Sequence as Many
from dataclasses import dataclass, field
from typing import Any

from headway.assembly.defaults import Defaults
from headway.core.errors import ContextOverflow, InvalidRequest
from headway.core.sampling import SamplingParams, random_key
from headway.core.sequence import Sequence, Tenant
from headway.engine.engine import Engine
from headway.models.program import Program
from headway.models.state import Footprint, KvDtype
from headway.text.chat_template import ChatTemplate, Message
from headway.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Terms:
    """Who asks, and how the request is to be scheduled."""

    tenant: Tenant = field(default_factory=Tenant)
    priority: int = 0
    cache_salt: str = ""
    timeout: float | None = None


@dataclass(frozen=True)
class Model:
    program: Program
    tokenizer: Tokenizer
    template: ChatTemplate
    defaults: Defaults
    engine: Engine
    weight_bytes: int
    kv_dtype: KvDtype
    footprint: Footprint

    @property
    def max_model_len(self) -> int:
        return self.engine.scheduler.config.max_model_len

    def encode_prompt(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if not text:
            raise InvalidRequest("The prompt is empty.", "prompt")
        # Text that cannot possibly fit is refused without the cost of tokenising it.
        limit = self.max_model_len
        if len(text) > limit and len(text) > limit * self.tokenizer.longest_token:
            raise ContextOverflow(limit, f"{len(text)} characters")
        return self.tokenizer.encode(text, add_special_tokens)

    def encode_chat(
        self,
        messages: Many[Message],
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        text = self.template.render(messages, add_generation_prompt, variables)
        return self.encode_prompt(text, add_special_tokens=False)

    def check_token_ids(self, ids: Iterable[object], param: str) -> None:
        size = self.program.vocab_size
        for token in ids:
            if type(token) is not int or not 0 <= token < size:
                raise InvalidRequest(
                    f"{param} holds {token!r:.40}, which is not a token id: the vocabulary runs "
                    f"from 0 to {size - 1}.",
                    param,
                )

    def check_prompt(self, prompt: list[int], params: SamplingParams) -> None:
        if not prompt:
            raise InvalidRequest("The prompt is empty.", "prompt")
        if len(prompt) + (params.max_tokens != 0) > self.max_model_len:
            raise ContextOverflow(self.max_model_len, f"{len(prompt)} tokens")
        self.check_token_ids(prompt, "prompt")

    def sequences(
        self, request_id: str, prompts: list[list[int]], params: SamplingParams, terms: Terms
    ) -> list[Sequence]:
        """Each prompt's `n` choices, prompt by prompt."""
        self.check_token_ids(params.stop_token_ids, "stop_token_ids")
        self.check_token_ids(params.logit_bias, "logit_bias")
        end_ids = frozenset() if params.ignore_eos else self.defaults.end_ids
        stop_ids = end_ids.union(params.stop_token_ids)
        seed = secrets.randbits(64) if params.seed is None else params.seed
        wanted = self.max_model_len if params.max_tokens is None else params.max_tokens
        made: list[Sequence] = []
        for index, prompt in enumerate(prompts):
            self.check_prompt(prompt, params)
            for choice in range(params.n):
                sequence = Sequence(
                    id=f"{request_id}-{len(made)}",
                    tokens=list(prompt),
                    max_length=min(len(prompt) + wanted, self.max_model_len),
                    params=params,
                    stop_ids=stop_ids,
                    # A seeded prompt gets the same reply in a list as alone.
                    random_key=random_key(seed + index * (params.seed is None), choice),
                    tenant=terms.tenant,
                    priority=terms.priority,
                    cache_salt=terms.cache_salt,
                    timeout=terms.timeout,
                    leader=made[-choice] if choice else None,
                )
                made.append(sequence)
        return made
