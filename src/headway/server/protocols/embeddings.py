"""OpenAI's /v1/embeddings."""

from base64 import b64encode
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import TypeAdapter, WithJsonSchema

from headway.core.errors import InvalidRequest
from headway.core.request import Vectors
from headway.frontend.encoder import Encoded, Truncation
from headway.server.bodies import Name, ScheduledBody
from headway.server.json_lists import to_json
from headway.server.protocols.encoding import Encoding, check_count, in_batches, items_json

_INPUTS = TypeAdapter(str | list[int] | list[str] | list[list[int]]).json_schema()
# The names that a model may have for each kind of text, as sentence-transformers looks for them.
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


class EmbeddingBody(ScheduledBody):
    unsupported = {  # noqa: RUF012
        "add_special_tokens": (True,),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "messages": (),
        "normalize": (),
        "truncation_side": ("right",),
        "use_activation": (True,),
    }

    input: Annotated[Any, WithJsonSchema(_INPUTS)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate_prompt_tokens: int | None = None
    prompt_name: Name | None = None
    input_type: Literal["query", "document"] | None = None


class Embeddings(Encoding[EmbeddingBody]):
    id_prefix, task, schema = "embd-", "embed", EmbeddingBody

    def read(self) -> Encoded:
        body, model, given = self.body, self.model, self.body.input
        body.input = None
        model.check_dimensions(body.dimensions)
        is_one = isinstance(given, str) or (isinstance(given, list) and _all(given[:1], int))
        inputs = [given] if is_one and given != [] else given
        if not isinstance(inputs, list) or not (_all(inputs, str) or _all(inputs, list)):
            raise InvalidRequest("input must be text, token ids, or a list of either.", "input")
        check_count(inputs, "input")
        truncation = Truncation(body.truncate_prompt_tokens)
        names = _PROMPT_NAMES.get(body.input_type or "", ())
        prompt = body.prompt_name or next((n for n in names if n in model.pooling.prompts), None)
        if _all(inputs, str):
            return model.encode_texts(inputs, truncation, prompt)
        if prompt:
            raise InvalidRequest("A prompt can only be put before text.", "prompt_name")
        return model.take_tokens(inputs, truncation)

    def whole(self, rows: Vectors) -> Iterator[str]:
        usage = {"prompt_tokens": self.tokens, "total_tokens": self.tokens}
        envelope = {"id": self.id, "object": "list", "model": self.name, "usage": usage}
        yield f'{to_json(envelope)[:-1]},"data":['
        for first, some in in_batches(rows):
            vectors = enumerate(self.model.embeddings(some, self.body.dimensions), first)
            items = [
                {"object": "embedding", "index": index, "embedding": self._written(vector)}
                for index, vector in vectors
            ]
            yield ("," if first else "") + items_json(items)
        yield "]}"

    def _written(self, vector: Vectors) -> object:
        if self.body.encoding_format == "base64":
            return b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()


def _all(items: list[Any], kind: type) -> bool:
    return all(isinstance(item, kind) for item in items)
