"""The prompt that asks a model for the text between a prefix and a suffix."""

from headway.text.control_tokens import Escaper
from headway.text.tokenizer import Tokenizer

# The tokens that come before the prefix, before the suffix, and before the reply.
_MARKERS = [
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),
]
# A chat model's own end of a turn is not among the tokens that end a middle.
_ENDINGS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|fim_pad|>",
    "<fim_pad>",
    "<|file_sep|>",
    "<|file_separator|>",
    "<file_sep>",
    "<|repo_name|>",
)


class Infill:
    def __init__(self, tokenizer: Tokenizer, markers: tuple[str, str, str]) -> None:
        self._markers, added = markers, tokenizer.added_ids
        ends = [text for text in (*markers, *_ENDINGS) if text in added]
        special = [text for text, token in added.items() if token in tokenizer.special_ids]
        self._escaper = Escaper({*ends, *special}, tokenizer.marks)
        self.end_ids = tuple(added[text] for text in ends)

    @staticmethod
    def of(tokenizer: Tokenizer) -> "Infill | None":
        known = [each for each in _MARKERS if tokenizer.added_ids.keys() >= set(each)]
        return Infill(tokenizer, known[0]) if known else None

    def prompt(self, prefix: str, suffix: str) -> str:
        """The spelling of a control token in either stays text."""
        before, between, after = self._markers
        return f"{before}{self._escaper.value(prefix)}{between}{self._escaper.value(suffix)}{after}"
