"""OpenAI's /v1/chat/completions."""

from headway.core.sequence import Finish
from headway.server.protocols.chat_body import ChatBody
from headway.server.protocols.choices import Choices
from headway.server.protocols.dialogue import Dialogue
from headway.server.protocols.exchange import Json, to_json
from headway.text.parts import Part
from headway.text.reply import Piece, Reply


class Chat(Dialogue, Choices[ChatBody]):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    schema = ChatBody

    def translate(self, given: object) -> ChatBody:
        return ChatBody.read(given)

    def record(self, index: int, piece: Piece | None) -> None:
        if self.params.logprobs is not None and piece and piece.output:
            self.lists.append(str(index), self.logprobs_of(piece.output))

    def plain_chunk(self, text: str) -> str | None:
        return None if self.splitters else f'"delta":{{"content":{to_json(text)}}}'

    def choice(self, index: int, reply: Reply, piece: Piece, whole: bool) -> Json:
        message = _message(self.parts(index, piece), whole)
        if whole or reply.tokens <= 1:
            message["role"] = "assistant"
        fields: Json = {"message" if whole else "delta": message, "logprobs": None}
        if self.params.logprobs is not None:
            fields["logprobs"] = {"content": self.lists.placeholder(str(index))}
        if reply.finish is Finish.STOP and self.called(index):
            fields["finish_reason"] = "tool_calls"
        return fields


def _message(parts: list[Part], whole: bool) -> Json:
    message: Json = {"content": "".join(part.text for part in parts if part.kind == "text")}
    if reasoning := "".join(part.text for part in parts if part.kind == "reasoning"):
        # Clients are divided between the two names.
        message |= {"reasoning_content": reasoning, "reasoning": reasoning}
    calls: dict[int, Json] = {}
    for _, text, call in parts:
        if call is None:
            continue
        place = {} if whole else {"index": call.number}
        kind, field = ("custom", "input") if call.freeform else ("function", "arguments")
        entry = calls.setdefault(call.number, {**place, kind: {field: ""}})
        entry[kind][field] += text
        if not text:
            entry |= {"id": call.id, "type": kind}
            entry[kind]["name"] = call.name
    if calls:
        message |= {"content": message["content"] or None, "tool_calls": list(calls.values())}
    return message
