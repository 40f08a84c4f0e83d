"""Tools, and a small template in the manner of each family that calls them."""

import tokenizers

from tests.support.checkpoints import byte_tokenizer, write_checkpoint, write_tokenizer

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "enum": ["Oslo", "Lima"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "spots": {"type": "array", "items": {"$ref": "#/$defs/spot"}, "maxItems": 2},
    },
    "required": ["city", "days"],
    "$defs": {"spot": {"type": "boolean"}},
}
NOTE = {"type": "object", "properties": {"text": {"type": "string"}}}
SCHEMAS = {"weather": WEATHER, "clock": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": p}} for n, p in SCHEMAS.items()]

_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
CALLS = {
    "tagged": "<tool_call>\n" + _JSON + "\n</tool_call>",
    "elements": "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments | items %}"
    "<parameter={{ k }}>\n{{ v if v is string else v | tojson }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>",
    "listed": "[TOOL_CALLS][" + _JSON + "]{{ raise_exception('id') if call.id | length != 9 }}",
    "named": "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
    "parameters": _JSON.replace('"arguments"', '"parameters"'),
}
THINKS = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
ALWAYS_THINKS = "{# </think> #}<think>\n"


def template(style, opening=""):
    """A style that is not listed ignores tools."""
    calls = CALLS.get(style) and (
        "{% for call in m.tool_calls or [] %}{% set f = call.function %}"
        + CALLS[style]
        + "{% endfor %}"
    )
    return (
        ("{{ tools | tojson if tools }}" if calls else "")
        + "{% for m in messages %}[{{ m.role }}] {{ m.content }}"
        + (calls or "")
        + "</s>{% endfor %}{% if add_generation_prompt %}[assistant] "
        + opening
        + "{% endif %}"
    )


def write_marked_checkpoint(folder, marked=True):
    """Its markers can be single tokens: Qwen's ordinary, and Mistral's special."""
    tokenizer = byte_tokenizer()
    ordinary = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
    if marked:
        tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in ordinary])
        tokenizer.add_special_tokens(["[TOOL_CALLS]", "[ARGS]"])
    write_tokenizer(write_checkpoint(folder, max_position_embeddings=4096), tokenizer)
    return folder
