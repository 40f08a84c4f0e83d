"""What a reply must look like, written as a grammar for llguidance."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from headway.core.errors import InvalidRequest
from headway.text.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 2**17

# A small model that is free to write whitespace may never stop.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

Definition = dict[str, Any]
"""One of the named grammars that llguidance joins into a whole."""


class Grammar(NamedTuple):
    source: str
    param: str
    """The request's field to blame if it does not compile."""
    holds_json: bool


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def schema_definition(schema: Mapping[str, Any], lenient: bool = False) -> Definition:
    """`lenient` passes over keywords that cannot be enforced, instead of refusing them."""
    return {"json_schema": {**schema, "x-guidance": _ONE_LINE | {"lenient": lenient}}}


def regex_definition(pattern: str) -> Definition:
    return {"lark_grammar": f"start: /{regex_to_lark(pattern, 'dw')}/"}


def choice_definition(choices: Sequence[str]) -> Definition:
    return {"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(quoted, choices))}


def lark_definition(text: str) -> Definition:
    """Lark or GBNF."""
    _check_size(text, "structured_outputs")
    try:
        lark = any_to_lark(text)
    except Exception as error:  # The converter raises nothing narrower.
        message = f"The grammar is neither Lark, with a start rule, nor GBNF: {error!s:.300}"
        raise InvalidRequest(message, "structured_outputs") from error
    if "%llguidance" in lark.replace("%llguidance {}", ""):
        raise InvalidRequest("A grammar may not set %llguidance options.", "structured_outputs")
    return {"lark_grammar": lark}


def _check_size(text: str, param: str) -> None:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        message = f"{param} is too large: it may have {MAX_GRAMMAR_CHARACTERS} characters."
        raise InvalidRequest(message, param)


class GrammarWriter:
    """Each method returns a Lark expression, and keeps whatever that refers to."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._added = tokenizer.added_ids
        self._rules: list[str] = []
        self._definitions: list[Definition] = []

    def include(self, definition: Definition) -> str:
        name = f"part{len(self._definitions)}"
        self._definitions.append({"name": name, **definition})
        return f"@{name}"

    def rule(self, expression: str, attributes: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {expression}")
        return name

    def marker(self, text: str) -> str:
        """Its own token if it has one, since that is what the model was trained on."""
        return f"<[{self._added[text]}]>" if text in self._added else quoted(text)

    def through(self, marker: str) -> str:
        """Any text, and then the marker."""
        if marker in self._added:
            return f"/(?s:.*)/ {self.marker(marker)}"
        return self.rule(f"/(?s:.*)/ {quoted(marker)}", "[lazy]")

    def finish(self, start: str, param: str) -> Grammar:
        main = {"lark_grammar": "\n".join([f"start: {start}", *self._rules])}
        source = json.dumps({"grammars": [main, *self._definitions]}, ensure_ascii=False)
        _check_size(source, param)
        return Grammar(source, param, any("json_schema" in each for each in self._definitions))
