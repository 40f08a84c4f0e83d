"""OpenAI's /v1/chat/completions."""

from typing import Any

from headway.assembly.model import Model
from headway.core.errors import InvalidRequest
from headway.server.bodies import ChatBody
from headway.server.exchange import Exchange, Json, to_json
from headway.text.reply import Piece, Reply


class Chat(Exchange):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: Model, name: str, given: Any) -> None:
        body = self._request = ChatBody.read(given)
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        params = body.sampling(
            {"max_tokens": None, **model.defaults.sampling},
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        if params.max_tokens == 0:
            raise InvalidRequest("max_tokens must be at least 1.", "max_tokens")
        super().__init__(model, name, body, params)

    def prompts(self) -> list[list[int]]:
        body = self._request
        return [
            self.model.encode_chat(
                body.plain_messages, body.add_generation_prompt, body.chat_template_kwargs
            )
        ]

    def plain_chunk(self, text: str) -> str:
        return f'"delta":{{"content":{to_json(text)}}}'

    def choice(self, index: int, reply: Reply, pieces: list[Piece], whole: bool) -> Json:
        message = {"role": "assistant"} if whole or reply.tokens <= 1 else {}
        message["content"] = "".join(piece.text for piece in pieces)
        logprobs = None
        if self.params.logprobs is not None:
            entries = [
                self._entry(*output[:2]) | {"top_logprobs": [self._entry(*t) for t in output.top]}
                for output in (piece.output for piece in pieces)
                if output
            ]
            logprobs = {"content": entries}
        return {"message" if whole else "delta": message, "logprobs": logprobs}

    def _entry(self, token: int, logprob: float) -> Json:
        tokenizer = self.model.tokenizer
        raw = list(tokenizer.token_bytes(token))
        return {"token": tokenizer.token_label(token), "logprob": logprob, "bytes": raw}
