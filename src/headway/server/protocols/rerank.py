"""/v1/rerank, as Cohere, Jina and vLLM have it."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import FailFast, Field

from headway.core.request import Vectors
from headway.frontend.encoder import Encoded, Truncation
from headway.server.bodies import Body, ScheduledBody
from headway.server.json_lists import to_json
from headway.server.protocols.encoding import Encoding, check_count
from headway.server.protocols.exchange import Json


class Document(Body):
    text: str


class RerankBody(ScheduledBody):
    unsupported = {  # noqa: RUF012
        "instruction": ("",),
        "max_chunks_per_doc": (),
        "max_tokens_per_doc": (),
        "rank_fields": ([], ["text"]),
        "truncation_side": ("right",),
        "use_activation": (True,),
    }

    query: str
    documents: Annotated[list[str | Document], FailFast()]
    top_n: Annotated[int, Field(ge=0)] = 0
    """0 asks for all."""
    return_documents: bool = True
    truncate_prompt_tokens: int | None = None


class Rerank(Encoding[RerankBody]):
    id_prefix, task, schema = "rerank-", "score", RerankBody

    def read(self) -> Encoded:
        body = self.body
        check_count(body.documents, "documents")
        self._texts = [each if isinstance(each, str) else each.text for each in body.documents]
        truncation = Truncation(body.truncate_prompt_tokens, "documents")
        return self.model.encode_pairs([(body.query, text) for text in self._texts], truncation)

    def whole(self, rows: Vectors) -> Iterator[str]:
        scores = self.model.scores(rows)
        best = sorted(range(len(scores)), key=lambda index: -scores[index])
        usage = {"prompt_tokens": self.tokens, "total_tokens": self.tokens}
        yield f'{to_json({"id": self.id, "model": self.name, "usage": usage})[:-1]},"results":['
        for rank, index in enumerate(best[: self.body.top_n or None]):
            result: Json = {"index": index, "relevance_score": scores[index]}
            if self.body.return_documents:
                result["document"] = {"text": self._texts[index]}
            yield ("," if rank else "") + to_json(result)
        yield "]}"
