"""The assistant's next turn: its prompt, the grammar that it must follow, and how it is read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from headway.core.errors import InvalidRequest
from headway.core.sampling import SamplingParams
from headway.text.chat.images import take_images
from headway.text.chat.messages import Messages, plain_messages
from headway.text.chat.template import ChatTemplate, Message
from headway.text.control_tokens import new_mark
from headway.text.grammars.grammar import Definition, Grammar, GrammarWriter, check_size
from headway.text.harmony import HarmonySplitter
from headway.text.parts import Splitter
from headway.text.stops import ChatParams
from headway.text.thoughts import HARMONY, THINK, Thinking, ThoughtTags
from headway.text.tokenizer import Tokenizer
from headway.text.tools.dialect import Dialect
from headway.text.tools.formats import Format
from headway.text.tools.tool import Offer

# A model that has been made to call a tool tends to go on doing so.
MOST_FORCED_CALLS = 16


class Shape(NamedTuple):
    """What the reply's text must be, and the request's field that says so."""

    definition: Definition
    param: str
    is_one_lexeme: bool = False
    """True of a regex or a choice."""

    def grammar(self, tokenizer: Tokenizer) -> Grammar:
        """For a reply that is not a chat's."""
        writer = GrammarWriter(tokenizer)
        return writer.finish(writer.include(self.definition), self.param)


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    offer: Offer = field(default_factory=Offer)
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False


@dataclass(frozen=True)
class Turn:
    prompt: str
    """Where it spells a control token that is only text, it has one of the tokenizer's marks."""
    thinking: Thinking
    tags: ThoughtTags
    offer: Offer
    format: Format
    images: tuple[str, ...] = ()
    """The address of each image, in the order of their placeholders in the prompt."""

    @staticmethod
    def of(conversation: Conversation, template: ChatTemplate, dialect: Dialect) -> "Turn":
        offer, continues = conversation.offer, conversation.continue_final_message
        wording = dialect.with_tools if offer.tools else dialect.without_tools
        if template.tool_use and conversation.variables.get("tools"):
            wording = dialect.with_tools
        template = wording.template
        messages = plain_messages(conversation.messages)
        urls = take_images(messages, dialect.why_blind)
        messages, variables = wording.word(messages, offer, conversation.variables)
        messages = list(map(dialect.escaping.message, messages))
        variables = dialect.escaping.variables(variables)
        finished = len(messages) - continues
        messages[:finished] = map(wording.past_thoughts.placed, messages[:finished])
        order = dialect.images.place(messages, finished) if dialect.images and urls else []
        if continues:
            prompt = _continued(template, messages, variables)
        else:
            prompt = template.render(messages, conversation.add_generation_prompt, variables)
        if dialect.images and urls and prompt.count(dialect.images.token) != len(order):
            raise InvalidRequest("The chat template does not show each image once.", "messages")
        thinking, tags = Thinking.MAYBE, wording.thought_tags or THINK
        has_closed = tags != HARMONY and prompt.rstrip().endswith(tags.closer)
        if not wording.thought_tags or continues or has_closed:
            thinking = Thinking.NEVER
        if prompt.rstrip().endswith(tags.opener):
            thinking = Thinking.BEGUN
        return Turn(prompt, thinking, tags, offer, wording.format, tuple(urls[at] for at in order))

    @property
    def markers(self) -> list[str]:
        """What must not be hidden from the splitter, even if it is a special token."""
        thinks = self.thinking is not Thinking.NEVER
        return [self.tags.closer] * thinks + [self.format.opener] * bool(self.offer.tools)

    def sampling(self, params: SamplingParams, tokenizer: Tokenizer) -> ChatParams:
        """With what is needed to split the reply."""
        if any(tokenizer.added_ids.get(text) in tokenizer.special_ids for text in self.markers):
            params = replace(params, skip_special_tokens=False)
        return ChatParams.of(params, self.thinking, self.tags)

    def splitter(self, shaped: bool = False) -> Splitter:
        kind = HarmonySplitter if self.tags == HARMONY else Splitter
        return kind(self.thinking, self.offer, self.format, shaped, self.tags)

    def grammar(self, tokenizer: Tokenizer, shape: Shape | None) -> Grammar | None:
        """With a shape and tools to choose from, the reply is that shape or else calls."""
        offer, tags, writer = self.offer, self.tags, GrammarWriter(tokenizer)
        options, param = [], "tools"
        if shape and not offer.required:
            opener = "" if self.thinking is Thinking.NEVER else writer.marker(tags.answer_opener)
            options, param = [f"{opener} {writer.include(shape.definition)}"], shape.param
        elif not offer.required:
            return None
        if tools := [offer.tools[name] for name in offer.required or offer.tools]:
            check_size([tool.parameters for tool in tools], "tools")
            beside_json = options and shape and not shape.is_one_lexeme
            write = self.format.call_beside_json if beside_json else self.format.call
            call = writer.rule(" | ".join(write(writer, tool) for tool in tools))
            most = MOST_FORCED_CALLS if offer.parallel and self.format.parallel else 1
            options.append(self.format.calls(writer, call, most))
        start = f"({' | '.join(options)})"
        if self.thinking is not Thinking.NEVER:
            separator = writer.marker(tags.separator) or "/\\n{1,2}/?"
            thought = f"{writer.through(tags.closer)} {separator}"
            if self.thinking is Thinking.MAYBE:
                thought = f"({writer.marker(tags.opener)} {thought})?"
            start = f"{thought} {start}"
        return writer.finish(start, param)


def _continued(template: ChatTemplate, messages: Messages, variables: Mapping[str, Any]) -> str:
    """The prompt up to the end of the last message's text, which is found by a mark put there."""
    *earlier, last = messages
    mark = new_mark()
    marked = last | {"content": f"{last['content']}{mark} "}
    prompt, found, after = template.render([*earlier, marked], False, variables).rpartition(mark)
    if not found or ("tool_calls" in last and not last["content"]):
        raise InvalidRequest("The last message has no text that could be continued.", "messages")
    # A template that trimmed the space after the mark would have trimmed the text.
    return (prompt if after.startswith(" ") else prompt.rstrip()).replace(mark, "")
