"""Ollama's /api/embed, and the /api/embeddings that it replaced."""

import time
from collections.abc import Iterator

from headway.core.request import Vectors
from headway.frontend.encoder import AT_THE_CONTEXT, Encoded, Truncation
from headway.server.json_lists import to_json
from headway.server.protocols.encoding import Encoding, check_count, in_batches, items_json
from headway.server.protocols.ollama import nanoseconds
from headway.server.protocols.ollama_body import EmbedBody, OlderEmbedBody


class Embed(Encoding[EmbedBody]):
    """As in Ollama, inputs are truncated by default, and vectors have unit length."""

    id_prefix, task, schema = "embed-", "embed", EmbedBody

    def read(self) -> Encoded:
        self._arrived_at, body = time.monotonic(), self.body
        texts, body.input = [body.input] if isinstance(body.input, str) else body.input, ""
        check_count(texts, "input")
        self.model.check_dimensions(body.dimensions or None)
        return self.model.encode_texts(texts, Truncation(AT_THE_CONTEXT if body.truncate else None))

    def whole(self, rows: Vectors) -> Iterator[str]:
        took = nanoseconds(self._arrived_at, time.monotonic())
        times = {"total_duration": took, "load_duration": 0, "prompt_eval_count": self.tokens}
        yield f'{to_json({"model": self.name, **times})[:-1]},"embeddings":['
        for first, some in in_batches(rows):
            vectors = self.model.embeddings(some, self.body.dimensions, normalise=True)
            yield ("," if first else "") + items_json(vectors.tolist())
        yield "]}"


class OlderEmbed(Encoding[OlderEmbedBody]):
    id_prefix, task, schema = "embed-", "embed", OlderEmbedBody

    def read(self) -> Encoded:
        return self.model.encode_texts([self.body.prompt], Truncation(param="prompt"))

    def whole(self, rows: Vectors) -> Iterator[str]:
        yield f'{{"embedding":{items_json(self.model.embeddings(rows).tolist())}}}'
