"""Embedders and rerankers: real ones, and small random ones that transformers writes."""

import json
import random

import numpy as np
import tokenizers
import torch
import transformers

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

SENTENCES = [
    "The lighthouse keeper rowed to the mainland for paraffin once a month.",
    "Sourdough rises because wild yeast ferments the sugars in the flour.",
    "Paris is the capital of France, and it lies on the Seine.",
    "Die Bäckerei an der Ecke öffnet sonntags erst um acht Uhr.",
    "Поезд до Владивостока идёт почти неделю.",
    "Το πλοίο για την Κρήτη φεύγει κάθε βράδυ.",  # noqa: RUF001
    "长江是中国最长的河流。",
    "東京の桜は三月の終わりに咲きます。",
    "김치는 배추를 소금에 절여서 만든다.",
    "يصب نهر النيل في البحر المتوسط.",
    "गंगा नदी हिमालय से निकलती है।",
    "ภาษาไทยเขียนโดยไม่เว้นวรรคระหว่างคำ",
    "def mean(values):\n\treturn sum(values) / len(values)  # 🙂",
    "  spaces at both ends ",
    "",
]
CONTEXT = 200
_WORDS = ["pages", "of", "the", "cache", "hold", "keys", "And", "values", "über", "z"]
_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
# No width is a multiple of any tile.
_AWKWARD = {
    "vocab_size": 301,
    "hidden_size": 90,
    "intermediate_size": 345,
    "num_hidden_layers": 2,
    "num_attention_heads": 5,
    "max_position_embeddings": CONTEXT + 2,
    "pad_token_id": 1,
}


def random_texts(count, most_words=CONTEXT - 2, seed=0):
    """A random encoder reads each word as one token."""
    rng = random.Random(seed)
    return [" ".join(rng.choices(_WORDS, k=rng.randint(1, most_words))) for _ in range(count)]


def vectors(results):
    return np.array([each.outputs.embedding for each in results], np.float32)


def cosines(ours, theirs):
    return (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)


def _write_tokenizer(folder, has_segments):
    names = [*_SPECIAL, *_WORDS, "and"]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({name: n for n, name in enumerate(names)}, "<unk>")
    )
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>",
        pair="<s> $A </s> $B:1 </s>:1" if has_segments else "<s> $A </s> </s> $B </s>",
        special_tokens=[("<s>", 0), ("</s>", 2)],
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "cls_token": "<s>",
        "sep_token": "</s>",
        "pad_token": "<pad>",
        "model_max_length": CONTEXT,
        "model_input_names": ["input_ids", "attention_mask"] + ["token_type_ids"] * has_segments,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_encoder(folder, family="bert", scores=False, **fields):
    """Without the files of sentence-transformers, which then takes the mean."""
    torch.manual_seed(0)
    own = {"type_vocab_size": 2 if family == "bert" else 1, "num_labels": 1}
    config = transformers.AutoConfig.for_model(family, **_AWKWARD | own | fields)
    kind = transformers.AutoModelForSequenceClassification if scores else transformers.AutoModel
    model = kind.from_config(config)
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.data.normal_(0, 1.5 * weight.shape[-1] ** -0.5)
        else:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    _write_tokenizer(folder, family == "bert")
    return folder
