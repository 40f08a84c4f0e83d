"""Rebuilds a tokenizer from a GGUF file's vocabulary."""

from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from headway.core.errors import ModelError
from headway.weights.gguf.file import GgufFile

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPLITS = {"llama-bpe": _WORDS % "{1,3}", "qwen2": _WORDS % "", "deepseek-r1-qwen": _WORDS % ""}


def _byte_level(file: GgufFile, vocabulary: dict[str, int]) -> tokenizers.Tokenizer:
    # The file names how text is split into words, and does not hold the rule itself.
    splitting = file.get("tokenizer.ggml.pre", "default")
    merges = [tuple(merge.split(" ", 1)) for merge in file.need("tokenizer.ggml.merges")]
    tokenizer = tokenizers.Tokenizer(
        models.BPE(vocabulary, merges, ignore_merges=splitting == "llama-bpe")
    )
    steps: list[Any] = []
    if splitting in _SPLITS:
        steps.append(pre_tokenizers.Split(tokenizers.Regex(_SPLITS[splitting]), "isolated"))
    elif splitting == "smollm":
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    elif splitting != "gpt-2":
        raise ModelError(f"{file.path}: the pre-tokenizer {splitting!r} is not supported")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=splitting not in _SPLITS)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, to_bytes])
    if "qwen" in splitting:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentence_piece(file: GgufFile, vocabulary: dict[str, int]) -> tokenizers.Tokenizer:
    """SentencePiece joins whichever neighbours make the best-scored piece."""
    scores = file.need("tokenizer.ggml.scores")
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(vocabulary, key=lambda piece: -scores[vocabulary[piece]])
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    prefixed = file.get("tokenizer.ggml.add_space_prefix", True)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(
        prepend_scheme="first" if prefixed else "never", split=False
    )
    joining = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*joining, decoders.Strip(" ", int(prefixed), 0)])
    return tokenizer


def read_tokenizer(file: GgufFile) -> tuple[str, dict[str, Any]]:
    """The text of tokenizer.json, and the fields of tokenizer_config.json."""
    kind, tokens = file.need("tokenizer.ggml.model"), file.need("tokenizer.ggml.tokens")
    builders = {"gpt2": _byte_level, "llama": _sentence_piece}
    if kind not in builders:
        raise ModelError(f"{file.path}: the tokenizer {kind!r} is not supported")
    try:
        tokenizer = builders[kind](file, {token: index for index, token in enumerate(tokens)})
        for token, role in zip(tokens, file.need("tokenizer.ggml.token_type"), strict=True):
            if role in (TokenType.CONTROL, TokenType.USER_DEFINED):
                special = role == TokenType.CONTROL
                tokenizer.add_tokens([AddedToken(token, special=special, normalized=False)])
        ids = {name: file.get(f"tokenizer.ggml.{name}_token_id") for name in ("bos", "eos")}
        settings = {f"{name}_token": tokens[at] for name, at in ids.items() if at is not None}
    except ModelError:
        raise
    except Exception as error:  # The tokenizers library raises nothing narrower.
        raise ModelError(f"{file.path}: the vocabulary is damaged: {error}") from error
    usually = kind == "llama" or file.get("tokenizer.ggml.pre") == "llama-bpe"
    if ids["bos"] is not None and file.get("tokenizer.ggml.add_bos_token", usually):
        bos = settings["bos_token"]
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[bos, "$A"], special_tokens=[(bos, ids["bos"])]
        )
    return tokenizer.to_str(), settings | {"chat_template": file.get("tokenizer.chat_template")}
