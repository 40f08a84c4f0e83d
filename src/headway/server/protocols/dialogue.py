"""What the conversational protocols share: a turn's prompt, and its replies split into parts."""

from headway.core.errors import InvalidRequest
from headway.core.step import Output
from headway.server.protocols.chat_body import ChatBody
from headway.server.protocols.exchange import Exchange, Json, Prepared
from headway.text.parts import Part
from headway.text.reply import Piece


class Dialogue(Exchange[ChatBody]):
    def read(self) -> Prepared:
        body, model = self.body, self.model
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        params = body.sampling(
            {"max_tokens": None, **model.defaults.sampling},
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        if params.max_tokens == 0:
            raise InvalidRequest("max_tokens must be at least 1.", "max_tokens")
        turn, tokenizer = model.turn(body.conversation()), model.tokenizer
        params, shape = turn.sampling(params, tokenizer), body.shape()
        self.thought_tags = turn.tags
        choices = range(params.n if turn.markers else 0)
        self.splitters = [turn.splitter(shaped=shape is not None) for _ in choices]
        if turn.images:
            self.turn_with_images = turn
            return Prepared([], params, turn.grammar(tokenizer, shape))
        prompt = model.encode_prompt(turn.prompt, add_special_tokens=False)
        model.check_prompt(prompt, params)
        return Prepared([prompt], params, turn.grammar(tokenizer, shape))

    def parts(self, index: int, piece: Piece) -> list[Part]:
        if not self.splitters:
            return [Part("text", piece.text)] if piece.text else []
        return self.splitters[index].feed(piece.text, piece.finish is not None)

    def logprobs_of(self, output: Output) -> Json:
        tokenizer = self.model.tokenizer

        def entry(token: int, logprob: float) -> Json:
            raw = list(tokenizer.token_bytes(token))
            return {"token": tokenizer.token_label(token), "logprob": logprob, "bytes": raw}

        alternatives = [entry(*each) for each in output.top]
        return entry(output.token, output.logprob) | {"top_logprobs": alternatives}

    def called(self, index: int) -> bool:
        return bool(self.splitters and self.splitters[index].calls)
