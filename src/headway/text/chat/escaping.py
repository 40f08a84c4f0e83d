"""Decides which control tokens stay text in each part of a conversation."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from headway.core.errors import InvalidRequest
from headway.text.chat.template import ChatTemplate
from headway.text.control_tokens import Escaper
from headway.text.thoughts import MISTRAL, THINK

# A model writes these within its turn, and a system prompt may show it how.
_WITHIN_A_REPLY = {THINK.opener, THINK.closer, MISTRAL.opener, MISTRAL.closer}
_WITHIN_A_REPLY |= {"<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]"}
# Vocabularies also add words and runs of spaces, which control nothing.
_TAG = re.compile(r"<.+>|\[.+\]")
_PLAIN_CHAT = [{"role": role, "content": "?"} for role in ("user", "assistant", "user")]


class Escaping:
    def __init__(
        self, template: ChatTemplate, call_markers: Iterable[str], placeholders: Iterable[str]
    ) -> None:
        within_a_reply = _WITHIN_A_REPLY.union(call_markers)
        tokenizer, plain_chat = template.tokenizer, ""
        with suppress(InvalidRequest):
            plain_chat = template.render(_PLAIN_CHAT)
        sources = template.source + (template.tool_use.source if template.tool_use else "")
        added = tokenizer.added_ids
        tags = {text for text in added if _TAG.fullmatch(text)}
        # Some vocabularies do not call the tokens that open and close a turn special.
        control = {text for text in added if added[text] in tokenizer.special_ids}
        control |= {text for text in tags - within_a_reply if text in plain_chat}
        control |= {text for text in tokenizer.special_tokens.values() if text in tags}
        control.update(placeholders)
        in_template = {text for text in tags if text in sources}
        self._for_users = Escaper(control, tokenizer.marks)
        self._for_tools = Escaper(control | in_template, tokenizer.marks)
        self._for_replies = Escaper(control - within_a_reply, tokenizer.marks)

    def message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        escaper = self._for_tools if message["role"] == "tool" else self._for_users
        if message["role"] in ("assistant", "system"):
            escaper = self._for_replies
        return {
            key: escaper.content(value) if key == "content" else self._for_users.value(value)
            for key, value in message.items()
        }

    def variables(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """A variable such as `bos_token` is there to name a control token."""
        return {
            name: value if name.endswith("_token") else self._for_users.value(value)
            for name, value in variables.items()
        }
