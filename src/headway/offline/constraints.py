"""Tools and structured output for `LLM`, read exactly as the server reads them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from headway.core.sampling import SamplingParams
from headway.server.bodies import GenerationBody
from headway.server.protocols.chat_body import ConversationBody
from headway.text.chat.turn import Shape
from headway.text.grammars.check import GrammarChecker
from headway.text.grammars.grammar import Grammar
from headway.text.grammars.guide import Guides, MatcherGuide
from headway.text.tools.tool import Offer


def offer_of(tools: Sequence[Mapping[str, Any]], choice: object) -> Offer:
    return ConversationBody.read({"messages": [], "tools": tools, "tool_choice": choice}).offer()


def shape_of(params: SamplingParams) -> Shape | None:
    return GenerationBody.read({"structured_outputs": params.structured_outputs}).shape()


@contextmanager
def compiled(guides: Guides, grammars: list[Grammar | None]) -> Iterator[list[MatcherGuide | None]]:
    """Each distinct grammar is compiled once."""
    with ExitStack() as stack:
        checker = stack.enter_context(closing(GrammarChecker()))
        known = {
            grammar: stack.enter_context(closing(guides.compile(checker.check(grammar))))
            for grammar in dict.fromkeys(filter(None, grammars))
        }
        yield [grammar and known[grammar] for grammar in grammars]
