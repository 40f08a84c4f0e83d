"""Works out which tokens a grammar allows next, off the engine's thread."""

import logging
import time
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from contextlib import suppress
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from headway.core.errors import HeadwayError, InvalidRequest
from headway.core.sequence import Draft
from headway.core.threads import on_a_deep_stack
from headway.text.grammars.grammar import Grammar
from headway.text.grammars.mask_queue import MaskQueue
from headway.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

MAX_MASK_SECONDS = 0.25
# More than a 64-bit number can use. A small model that has written this many seldom stops.
MOST_DIGITS = 24
# A matcher keeps every state that its masks have passed through, which for some patterns is 100 MB
# for each second spent on them. After this long it is made again from the reply's tokens alone.
REBUILD_SECONDS = 0.05
_LOOK_AHEAD_SECONDS = 0.002


def _ending_number(mask: bytes, tokenizer: Tokenizer) -> bytes:
    """Forbids another digit, unless it would be in a string or nothing else may follow."""
    allowed = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
    for token in np.flatnonzero(allowed):
        first = tokenizer.token_bytes(int(token))[:1]
        if first == b'"':
            return mask
        allowed[token] = not first.isdigit()
    return np.packbits(allowed, bitorder="little").tobytes() if allowed.any() else mask


class MatcherGuide:
    """Copies serve the choices of one request, and share a matcher until they first advance."""

    def __init__(self, matcher: LLMatcher, grammar: Grammar, tokenizer: Tokenizer) -> None:
        self.grammar = grammar
        self.error: HeadwayError | None = None
        self.mask: bytes | None = None
        self._first = self._matcher = matcher
        self._taken: list[int] = []
        self._mask_seconds = 0.0
        self._tokenizer, self._digits = tokenizer, 0
        self._find_mask()
        self._queue = MaskQueue(self._mask_seconds)
        self._no_tokens = bytes(len(self.mask or b""))

    def advance(self, tokens: list[int]) -> Future[None]:
        self.mask = None
        return self._queue.submit(lambda: self._take_or_fail(tokens))

    def look_ahead(self, guesses: list[int], most: int) -> Future[tuple[Draft, list[bool]]]:
        done: Future[tuple[Draft, list[bool]]] = Future()
        # The engine does not wait long, so the guide may have moved on before this starts.
        known = len(self._taken)

        def job() -> None:
            if len(self._taken) == known:
                with suppress(BaseException):  # If it matters, the guide itself meets it next.
                    done.set_result(self._drafted(guesses, most))

        self._queue.submit(job)
        return done

    def close(self) -> None:
        """Ends the work for this guide and all its copies."""
        self._queue.close()

    def take(self, tokens: Sequence[int]) -> None:
        if self._matcher is self._first or self._mask_seconds > REBUILD_SECONDS:
            self._rebuild()
        self._taken += tokens
        self._matcher.consume_tokens(list(tokens))
        for text in map(self._tokenizer.token_bytes, tokens):
            self._digits = self._digits + len(text) if text.isdigit() else 0
        self._find_mask()

    def _drafted(self, guesses: list[int], most: int) -> tuple[Draft, list[bool]]:
        """The same masks that the reply would meet, from a copy that takes the guesses."""
        tokens: list[int] = []
        masks: list[bytes] = []
        forced: list[bool] = []
        ahead, started = self, time.thread_time()
        while len(tokens) < most and time.thread_time() - started < _LOOK_AHEAD_SECONDS:
            following = ahead._matcher.compute_ff_tokens()[:1]
            if not (candidates := following or guesses[:1]) or not ahead.mask:
                break
            token = candidates[0]
            if not ahead.mask[token // 8] >> token % 8 & 1:
                break
            if ahead is self:
                ahead = copy(self)
                ahead._matcher, ahead._taken = self._matcher.deep_copy(), list(self._taken)
            ahead.take([token])
            if ahead.error or not ahead.mask:
                break
            guesses = guesses[1:] if guesses[:1] == [token] else []
            tokens.append(token)
            masks.append(ahead.mask)
            forced.append(bool(following))
        return Draft(tuple(tokens), tuple(masks)), forced

    def _rebuild(self) -> None:
        self._matcher, self._taken = self._first.deep_copy(), list(self._taken)
        self._matcher.consume_tokens(self._taken)
        self._mask_seconds = 0.0

    def _take_or_fail(self, tokens: list[int]) -> None:
        try:
            self.take(tokens)
        except BaseException:  # A panic in llguidance is not an Exception.
            logger.exception("A grammar failed")
            self.error = HeadwayError(f"Internal error while enforcing {self.grammar.param}.")
            self.mask = self._no_tokens

    def _find_mask(self) -> None:
        started = time.thread_time()
        mask = self._matcher.compute_bitmask()
        seconds = time.thread_time() - started
        self._mask_seconds += seconds
        problem = self._matcher.get_error().removesuffix("<non-verbose/>").strip()[:500]
        if problem.startswith("NoExtension"):
            problem = "no text satisfies it"
        elif seconds > MAX_MASK_SECONDS:
            problem = f"it is too complex, since one token took over {MAX_MASK_SECONDS} s"
        if problem:
            param = self.grammar.param
            self.error = InvalidRequest(f"{param} cannot be enforced", param, quoting=problem)
        elif self._digits >= MOST_DIGITS and self.grammar.holds_json:
            mask = _ending_number(mask, self._tokenizer)
        self.mask = bytes(len(mask)) if problem else mask


class Guides:
    """Compiles grammars for one model."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: Collection[int]) -> None:
        self._tokenizer, self._vocab_size, self._end_ids = tokenizer, vocab_size, sorted(end_ids)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_vocabulary"}

    def prepare(self) -> bool:
        """Indexing the vocabulary holds the GIL, so a server does it before it has any streams."""
        return isinstance(self._vocabulary, LLTokenizer)

    def compile(self, grammar: Grammar) -> MatcherGuide:
        """The grammar must have come from a `GrammarChecker`."""
        vocabulary = self._vocabulary
        if isinstance(vocabulary, str):
            message = f"This model cannot follow a grammar: {vocabulary}."
            raise InvalidRequest(message, grammar.param, "unsupported_parameter")

        def start() -> MatcherGuide:
            limits = LLParserLimits(verbose_errors=False)
            matcher = LLMatcher(vocabulary, grammar.source, log_level=0, limits=limits)
            return MatcherGuide(matcher, grammar, self._tokenizer)

        # The compiler recurses through a grammar's references.
        guide = on_a_deep_stack(start)
        if guide.error:
            raise guide.error
        return guide

    @cached_property
    def _vocabulary(self) -> LLTokenizer | str:
        """Or why there is none."""
        if not self._end_ids:
            return "it has no end-of-text token"
        size = max(self._vocab_size, self._tokenizer.size)
        try:
            return LLTokenizer(self._tokenizer.to_json(), size, self._end_ids)
        except ValueError as error:
            return str(error)
