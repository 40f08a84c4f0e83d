"""Tokenises an encoder's inputs: a text or a pair of them, between the model's special tokens."""

from collections.abc import Iterator
from itertools import groupby

import tokenizers
from tokenizers import normalizers

from headway.core.cancellation import checkpoint
from headway.core.errors import ModelError
from headway.text.windows import WINDOW_CHARACTERS, encode_in_windows

_SHORT_CHARACTERS = WINDOW_CHARACTERS // 4
_SHORT_AT_ONCE = 8


class InputTokenizer:
    def __init__(self, tokenizer: tokenizers.Tokenizer, lowers_case: bool, pairs: bool) -> None:
        """Each input is two texts if `pairs` is set, and otherwise one."""
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if lowers_case:
            steps = [normalizers.Lowercase(), tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence(
                [each for each in steps if each is not None]
            )
        self._tokenizer = tokenizer
        sample = tokenizer.encode("a", "a" if pairs else None)
        sources = zip(sample.sequence_ids, sample.ids, sample.type_ids, strict=True)
        # Each part is a special token, or None for the place of a text; and its segment.
        self._parts: list[tuple[int | None, int]] = []
        for source, run in groupby(sources, lambda each: each[0]):
            tokens = [(token, segment) for _, token, segment in run]
            self._parts += tokens if source is None else [(None, tokens[0][1])]
        self.special_count = sum(token is not None for token, _ in self._parts)
        if len(self._parts) != self.special_count + 1 + pairs:
            raise ModelError("the tokenizer does not say where its special tokens go")

    @property
    def opening(self) -> int:
        """How many special tokens come before the first text."""
        return [token for token, _ in self._parts].index(None)

    def encode(self, texts: list[str], most: int) -> Iterator[list[int]]:
        """Without special tokens. A text of over `most` tokens may be cut soon after that."""
        for is_short, run in groupby(texts, lambda text: len(text) <= _SHORT_CHARACTERS):
            some = list(run)
            if not is_short:
                yield from (self._encode_long(text, most) for text in some)
                continue
            for first in range(0, len(some), _SHORT_AT_ONCE):
                checkpoint()
                batch = some[first : first + _SHORT_AT_ONCE]
                encodings = self._tokenizer.encode_batch_fast(batch, add_special_tokens=False)
                yield from (encoding.ids for encoding in encodings)

    def encode_in_parts(self, text: str, add_special_tokens: bool) -> Iterator[list[int]]:
        special = [token for token, _ in self._parts if token is not None] * add_special_tokens
        yield special[: self.opening]
        yield from encode_in_windows(self._tokenizer, text)
        yield special[self.opening :][-1:]

    def join(self, *texts: list[int]) -> tuple[list[int], list[int]]:
        """An input's tokens, and the segment of each."""
        tokens: list[int] = []
        segments: list[int] = []
        remaining = iter(texts)
        for token, segment in self._parts:
            part = next(remaining) if token is None else [token]
            tokens += part
            segments += [segment] * len(part)
        return tokens, segments

    def _encode_long(self, text: str, most: int) -> list[int]:
        tokens: list[int] = []
        for part in encode_in_windows(self._tokenizer, text):
            tokens += part
            if len(tokens) > most:
                break
        return tokens


def cut_to_fit(texts: list[list[int]], room: int) -> list[list[int]]:
    """Of a pair, the longer gives way first, as in transformers."""
    if len(texts) == 1:
        return [texts[0][:room]]
    first, second = texts
    kept = min(len(first), len(second), room // 2)
    if len(first) > len(second):
        return [first[: room - kept], second[:kept]]
    return [first[:kept], second[: room - kept]]
