"""OpenAI's /v1/completions."""

from array import array
from collections.abc import Sequence
from itertools import accumulate

from headway.core.cancellation import checkpoint
from headway.core.errors import InvalidRequest
from headway.core.step import Output
from headway.server.bodies import CompletionBody
from headway.server.protocols.choices import Choices
from headway.server.protocols.exchange import Json, Prepared, to_json
from headway.text.reply import Piece, Reply, Utf8Decoder

_DEFAULT_MAX_TOKENS = 16
_LOGPROB_LISTS = ("tokens", "text_offset", "token_logprobs", "top_logprobs")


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
        if body.suffix and body.echo:
            raise InvalidRequest("echo cannot be used with suffix.", "echo")
        if body.suffix:
            params = model.infill_params(params)
        self._echoes: list[str] = []
        self._prompt_offsets: list[Sequence[int]] = []
        self._scored_counts: dict[int, int] = {}
        encoded: list[Sequence[int]] = []
        for prompt in body.prompts:
            checkpoint()
            if body.suffix:
                if not isinstance(prompt, str):
                    raise InvalidRequest("With a suffix, the prompt must be text.", "prompt")
                tokens = model.encode_infill(prompt, body.suffix)
            elif isinstance(prompt, str):
                tokens = model.encode_prompt(prompt, body.add_special_tokens)
            else:
                tokens = prompt
            # Checked one by one, so that a bad prompt spares the work on the rest.
            model.check_prompt(tokens, params)
            encoded.append(array("i", tokens))
            echo = ""
            if body.echo:
                echo = prompt if isinstance(prompt, str) else model.tokenizer.decode(tokens)
            self._echoes.append(echo)
            if params.prompt_logprobs is not None:
                self._prompt_offsets.append(self._offsets(tokens, echo))
        shape = body.shape()
        return Prepared(encoded, params, shape.grammar(model.tokenizer) if shape else None)

    def record(self, index: int, piece: Piece | None) -> None:
        if self.params.logprobs is None:
            return
        if self.body.echo:
            self._record_prompt(index)
        if piece and piece.output:
            offset = len(self._echoes[index // self.params.n]) + piece.offset
            self._add_logprobs(index, piece.output.token, offset, piece.output)

    def plain_chunk(self, text: str) -> str | None:
        return '"text":' + to_json(text)

    def choice(self, index: int, reply: Reply, piece: Piece, whole: bool) -> Json:
        opens = whole or reply.tokens <= 1
        text = self._echoes[index // self.params.n] + piece.text if opens else piece.text
        if self.params.logprobs is None:
            return {"text": text, "logprobs": None}
        logprobs = {name: self.lists.placeholder(f"{index}.{name}") for name in _LOGPROB_LISTS}
        return {"text": text, "logprobs": logprobs}

    def _offsets(self, tokens: list[int], echo: str) -> Sequence[int]:
        """Where each token of a prompt starts in its text."""
        decode = Utf8Decoder("replace").decode
        lengths = [len(decode(self.model.tokenizer.token_bytes(token))) for token in tokens]
        # Whatever the tokenizer put in front of the text, such as BOS, takes no room in it.
        first = min(0, len(echo) - sum(lengths))
        return array("i", (max(0, offset) for offset in accumulate(lengths, initial=first)))

    def _record_prompt(self, index: int) -> None:
        reply, offsets = self.replies[index], self._prompt_offsets[index // self.params.n]
        if index not in self._scored_counts:
            # Nothing comes before the first token, so it has no logprob.
            self._add_logprobs(index, int(reply.sequence.request.prompt[0]), 0, None)
            self._scored_counts[index] = 0
        for output in reply.scored:
            self._scored_counts[index] += 1
            self._add_logprobs(index, output.token, offsets[self._scored_counts[index]], output)
        reply.scored.clear()

    def _add_logprobs(self, index: int, token: int, offset: int, output: Output | None) -> None:
        label = self.model.tokenizer.token_label
        logprob = top = None
        if output:
            logprob = output.logprob
            top = {label(each): value for each, value in [*output.top, (token, logprob)]}
        for name, item in zip(_LOGPROB_LISTS, (label(token), offset, logprob, top), strict=True):
            self.lists.append(f"{index}.{name}", item)
