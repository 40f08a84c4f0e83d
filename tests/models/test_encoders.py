"""Embedders and rerankers against sentence-transformers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from headway import LLM
from headway.backends.cpu import _native
from headway.core.errors import HeadwayError, InvalidRequest
from headway.engine.events import Observer
from tests.support.checkpoints import edit_json
from tests.support.encoders import (
    CONTEXT,
    E5,
    MINILM,
    MULTILINGUAL,
    RERANKER,
    SENTENCES,
    cosines,
    random_texts,
    vectors,
    write_encoder,
)
from tests.support.engines import engine_of

TEXTS = [*random_texts(6), "keys <pad> of the <pad> cache", ""]
QUERIES = ["What makes bread rise?", "Which city is the capital of France?", "最长的河流"]
# The last is longer than any of these models takes.
PASSAGES = [
    *filter(None, SENTENCES),
    " ".join(SENTENCES[:3] * 2),
    Path("LICENSE").read_text()[:6000],
]
WORDS = ["", "Paris", "yeast", "?"]
QWEN3 = {"family": "qwen3", "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 24}


def scores(results):
    return np.array([each.outputs.score for each in results])


def saved(folder, *after, encoder=None, transformer=None, **settings):
    """A random model, saved by sentence-transformers itself."""
    base = write_encoder(folder / "base", **encoder or {})
    first = modules.Transformer(str(base), **transformer or {})
    SentenceTransformer(modules=[first, *after], **settings).save(str(folder / "model"))
    return folder / "model"


def assert_embeds_alike(folder, **asked):
    theirs = SentenceTransformer(str(folder)).encode(TEXTS[:-1], **asked)
    ours = vectors(LLM(folder).embed(TEXTS[:-1], truncate_prompt_tokens=-1, **asked))
    np.testing.assert_allclose(ours, theirs, atol=2e-4 * np.abs(theirs).max())


def assert_same_ranking(ours, theirs, tie):
    """Only documents whose scores are within `tie` may change places."""
    in_our_order = theirs[np.argsort(-ours)]
    assert (in_our_order[1:] - np.minimum.accumulate(in_our_order)[:-1]).max() < tie
    assert ours.argmax() == theirs.argmax()


@pytest.mark.parametrize(
    "name", [MINILM, *(pytest.param(each, marks=pytest.mark.slow) for each in (E5, MULTILINGUAL))]
)
def test_real_embedders_match_in_several_scripts(name):
    texts, count = QUERIES + PASSAGES, len(QUERIES)
    oracle = SentenceTransformer(name)
    theirs, their_words = oracle.encode(texts), oracle.encode(WORDS)
    for quantization, least, tie in (("none", 0.9999, 1e-5), ("int8", 0.999, 0.01)):
        llm = LLM(name, quantization=quantization)
        ours = vectors(llm.embed(texts, truncate_prompt_tokens=-1))
        assert cosines(ours, theirs).min() > least
        np.testing.assert_allclose(*(np.linalg.norm(v, axis=1) for v in (ours, theirs)), rtol=0.02)
        # With no other tokens to average over, the outliers in [CLS] and [SEP] set the error.
        assert cosines(vectors(llm.embed(WORDS)), their_words).min() > 2 * least - 1
        for query in range(count):
            rankings = (cosines(v[count:], v[query : query + 1]) for v in (ours, theirs))
            assert_same_ranking(*rankings, tie)


@pytest.mark.slow
def test_the_real_reranker_matches():
    oracle = CrossEncoder(RERANKER)
    expected = {query: oracle.predict([(query, each) for each in PASSAGES]) for query in QUERIES}
    for quantization, error in (("none", 1e-3), ("int8", 0.15)):
        llm = LLM(RERANKER, quantization=quantization)
        for query, theirs in expected.items():
            ours = scores(llm.score(query, PASSAGES, truncate_prompt_tokens=-1))
            np.testing.assert_allclose(ours, theirs, atol=error)
            assert_same_ranking(ours, theirs, error)


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
def test_each_family_embeds_and_scores_on_every_instruction_set(family, tmp_path, monkeypatch):
    embedder = write_encoder(tmp_path / "embedder", family)
    reranker = write_encoder(tmp_path / "reranker", family, scores=True, hidden_act="gelu_new")
    pairs = list(zip(random_texts(8, seed=1), random_texts(8, seed=2), strict=True))
    their_vectors = SentenceTransformer(str(embedder)).encode(TEXTS)
    their_scores = CrossEncoder(str(reranker)).predict(pairs)
    for name in _native.instruction_sets():
        monkeypatch.setenv("HEADWAY_ISA", name)
        np.testing.assert_allclose(vectors(LLM(embedder).embed(TEXTS)), their_vectors, atol=3e-4)
        ours = LLM(reranker).score(*zip(*pairs, strict=True), truncate_prompt_tokens=-1)
        np.testing.assert_allclose(scores(ours), their_scores, atol=1e-4)
        rounded = vectors(LLM(embedder, quantization="int8").embed(TEXTS))
        assert cosines(rounded, their_vectors).min() > 0.999


@pytest.mark.parametrize(
    "mode", ["cls", "lasttoken", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
)
def test_each_mode_of_pooling_with_and_without_its_prompt(mode, tmp_path):
    pool = modules.Pooling(90, mode, include_prompt=False)
    folder = saved(tmp_path, pool, prompts={"query": "hold the keys ", "document": ""})
    assert_embeds_alike(folder)
    assert_embeds_alike(folder, prompt_name="query")


def test_dense_layers_a_default_prompt_lower_case_and_a_shorter_context(tmp_path):
    folder = saved(
        tmp_path,
        modules.Pooling(90),
        modules.Dense(90, 37),
        modules.Dense(37, 21, bias=False, activation_function=torch.nn.Identity()),
        modules.Normalize(),
        transformer={"max_seq_length": 50, "do_lower_case": True},
        prompts={"query": "the cache "},
        default_prompt_name="query",
    )
    assert_embeds_alike(folder)
    theirs = SentenceTransformer(str(folder), truncate_dim=8).encode(
        ["keys"], normalize_embeddings=True
    )
    np.testing.assert_allclose(vectors(LLM(folder).embed("keys", dimensions=8)), theirs, atol=1e-4)


def test_a_decoder_embeds_by_its_last_token(tmp_path):
    pool = modules.Pooling(90, "lasttoken")
    folder = saved(tmp_path, pool, modules.Normalize(), encoder=QWEN3, prompts={"query": "of "})
    assert_embeds_alike(folder, prompt_name="query")


class Cuts(Observer):
    count = 0

    def on_step(self, step):
        self.count += any(not each.request.inputs.is_between(end) for each, _, end in step.plan)


@pytest.mark.parametrize("quantization", ["none", "int8"])
@pytest.mark.parametrize("encoder", [{}, QWEN3], ids=["bert", "qwen3"])
def test_an_input_is_bit_identical_alone_in_a_crowd_and_in_pieces(encoder, quantization, tmp_path):
    folder, texts = saved(tmp_path, modules.Pooling(90), encoder=encoder), random_texts(30)
    alone = LLM(folder, quantization=quantization, threads=1)
    expected = np.concatenate([vectors(alone.embed(text)) for text in texts])
    for threads, tokens in ((2, 2048), (16, 301), (3, 7)):
        options = {"threads": threads, "max_num_batched_tokens": tokens, "max_num_seqs": 4}
        llm, cuts = LLM(folder, quantization=quantization, **options), Cuts()
        engine_of(llm).observers.append(cuts)
        assert np.array_equal(vectors(llm.embed(texts)), expected)
        assert cuts.count or tokens > CONTEXT


def test_token_ids_overlong_inputs_and_the_wrong_method(embedder, reranker, tiny):
    llm = LLM(embedder)
    (result,) = llm.embed("hold the keys")
    by_ids = llm.embed([result.prompt_token_ids, {"prompt": "hold the keys"}])
    assert [each.outputs for each in by_ids] == [result.outputs] * 2
    with pytest.raises(InvalidRequest, match=r"200 tokens.*prompts\[300\] has at least 201"):
        llm.embed(["keys"] * 300 + ["keys " * 199])
    (cut,) = llm.embed("hold the keys of the cache", truncate_prompt_tokens=5)
    assert cut.outputs == result.outputs
    for call, message in (
        (lambda: llm.generate("a"), "is for embed"),
        (lambda: LLM(reranker).embed("a"), "is for score"),
        (lambda: LLM(tiny).score("a", "b"), "is for generate"),
        (lambda: LLM(reranker).score(["a", "b"], ["c"]), "2 queries but 1"),
        (lambda: llm.embed([[301]]), "301"),
        (lambda: llm.embed("a", prompt_name="query"), "no prompt named"),
    ):
        with pytest.raises(InvalidRequest, match=message):
            call()


@pytest.fixture(scope="module")
def declared(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("declared"), modules.Pooling(90), modules.Dense(90, 8))


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"hidden_act": "mish"}, "hidden_act"),
        ("config.json", {"num_hidden_layers": 1}, "encoder.layer.1"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "mean"]}, "pooling_mode"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.Mish"}, "activation_function"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "model_type"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "default_prompt_name"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(declared, tmp_path, file, changes, named):
    folder = shutil.copytree(declared, tmp_path / "model")
    edit_json(folder / file, **changes)
    with pytest.raises(HeadwayError, match=named):
        LLM(folder)


def test_an_unknown_module_and_a_classifier_of_many_labels_are_refused(declared, tmp_path):
    folder = shutil.copytree(declared, tmp_path / "model")
    listed = json.loads((folder / "modules.json").read_text())
    listed[2]["type"] = "sentence_transformers.models.LayerNorm"
    (folder / "modules.json").write_text(json.dumps(listed))
    with pytest.raises(HeadwayError, match="Transformer Pooling LayerNorm"):
        LLM(folder)
    with pytest.raises(HeadwayError, match="this model has 3"):
        LLM(write_encoder(tmp_path / "classifier", scores=True, num_labels=3))
