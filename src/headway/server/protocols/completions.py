"""OpenAI's /v1/completions."""

from headway.core.step import Output
from headway.server.bodies import CompletionBody
from headway.server.protocols.choices import Choices
from headway.server.protocols.exchange import Json, Prepared, to_json
from headway.text.grammar import GrammarWriter
from headway.text.reply import Piece, Reply, Utf8Decoder

_DEFAULT_MAX_TOKENS = 16


class Completion(Choices[CompletionBody]):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    schema = CompletionBody

    def translate(self, given: object) -> CompletionBody:
        return CompletionBody.read(given)

    def read(self) -> Prepared:
        body, model = self.body, self.model
        params = body.sampling(
            {"max_tokens": _DEFAULT_MAX_TOKENS, **model.defaults.sampling},
            logprobs=body.logprobs,
            prompt_logprobs=body.logprobs if body.echo else None,
        )
        self._echoes: list[str] = []
        encoded = []
        for prompt in body.prompts:
            if isinstance(prompt, str):
                tokens = model.encode_prompt(prompt, body.add_special_tokens)
            else:
                tokens = prompt
            # Checked one by one, so that a bad prompt spares the work on the rest.
            model.check_prompt(tokens, params)
            encoded.append(tokens)
            if not body.echo:
                self._echoes.append("")
            else:
                self._echoes.append(
                    prompt if isinstance(prompt, str) else model.tokenizer.decode(tokens)
                )
        shape, writer = body.shape(), GrammarWriter(model.tokenizer)
        grammar = writer.finish(writer.include(shape.definition), shape.param) if shape else None
        return Prepared(encoded, params, grammar)

    def plain_chunk(self, text: str) -> str | None:
        return '"text":' + to_json(text)

    def choice(self, index: int, reply: Reply, pieces: list[Piece], whole: bool) -> Json:
        echo = self._echoes[index // self.params.n]
        opens = whole or reply.tokens <= 1
        text = (echo if opens else "") + "".join(piece.text for piece in pieces)
        if self.params.logprobs is None:
            return {"text": text, "logprobs": None}
        entries = self._prompt_entries(reply, echo) if opens and self.body.echo else []
        entries += [(p.output.token, len(echo) + p.offset, p.output) for p in pieces if p.output]
        label = self.model.tokenizer.token_label
        logprobs = {
            "tokens": [label(token) for token, _, _ in entries],
            "text_offset": [offset for _, offset, _ in entries],
            "token_logprobs": [output and output.logprob for _, _, output in entries],
            "top_logprobs": [
                output and {label(t): logprob for t, logprob in [*output.top, output[:2]]}
                for _, _, output in entries
            ],
        }
        return {"text": text, "logprobs": logprobs}

    def _prompt_entries(self, reply: Reply, echo: str) -> list[tuple[int, int, Output | None]]:
        sequence, decode = reply.sequence, Utf8Decoder("replace").decode
        tokens = sequence.tokens[: sequence.prompt_length]
        lengths = [len(decode(self.model.tokenizer.token_bytes(token))) for token in tokens]
        # Whatever the tokenizer put in front of the text, such as BOS, takes no room in it.
        offset = min(0, len(echo) - sum(lengths))
        entries = []
        for token, length, output in zip(tokens, lengths, [None, *reply.scored], strict=True):
            entries.append((token, max(0, offset), output))
            offset += length
        return entries
