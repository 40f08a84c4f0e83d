"""Embeddings and reranking over HTTP. `LLM` is compared with sentence-transformers elsewhere."""

import json

import numpy as np
import pytest

from headway import LLM
from tests.support.commands import printed
from tests.support.encoders import CONTEXT, random_texts, vectors
from tests.support.servers import wait_until

TEXTS = random_texts(40)
TOO_LONG = "keys " * CONTEXT


@pytest.fixture(scope="module")
def direct(embedder):
    return LLM(embedder).embed(TEXTS)


def test_every_form_of_input_and_output_gives_the_same_bits(application, direct):
    expected, ids = vectors(direct), [each.prompt_token_ids for each in direct]

    def embed(given, **fields):
        answer = application.openai.embeddings.create(model="embedder", input=given, **fields)
        assert [each.index for each in answer.data] == list(range(len(answer.data)))
        return answer, np.array([each.embedding for each in answer.data], np.float32)

    answer, by_base64 = embed(TEXTS)
    assert (answer.model, answer.usage.prompt_tokens) == ("embedder", sum(map(len, ids)))
    for ours in (by_base64, embed(TEXTS, encoding_format="float")[1], embed(ids)[1]):
        assert np.array_equal(ours, expected)
    for one in (TEXTS[0], ids[0]):
        assert np.array_equal(embed(one)[1], expected[:1])
    assert np.array_equal(embed(TEXTS, dimensions=7)[1], expected[:, :7])


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_reranking_orders_documents_by_their_scores(application, reranker, path):
    documents = random_texts(9, 50)
    scores = [each.outputs.score for each in LLM(reranker).score("the keys", documents)]
    best = np.argsort(scores)[::-1].tolist()
    asked = {"query": "the keys", "documents": [{"text": documents[0]}, *documents[1:]]}
    assert application.ask(path, asked).json["results"] == [
        {"index": n, "relevance_score": scores[n], "document": {"text": documents[n]}} for n in best
    ]
    top = application.ask(path, asked | {"top_n": 2, "return_documents": False}).json["results"]
    assert top == [{"index": n, "relevance_score": scores[n]} for n in best[:2]]


def test_an_overlong_input_is_refused_by_its_index_unless_it_may_be_cut(application):
    error = application.embed(["keys", "of", TOO_LONG]).error
    assert error["code"] == "context_length_exceeded"
    assert "input[2]" in error["message"]
    cut = application.embed(TOO_LONG * 500, truncate_prompt_tokens=-1).json
    assert cut["data"] == application.embed("keys " * (CONTEXT - 2)).json["data"]
    asked = {"query": "the", "documents": ["keys", TOO_LONG]}
    assert "documents[1]" in application.ask("/rerank", asked).error["message"]
    usage = application.ask("/rerank", asked | {"truncate_prompt_tokens": 10}).json["usage"]
    assert usage["prompt_tokens"] == 5 + 10


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": [[]]}, "input"),
        ({"input": ["a", [1]]}, "input"),
        ({"input": [[1, 301]]}, "input"),
        ({"input": [[1, "a"]]}, "input"),
        ({"input": [-1]}, "input"),
        ({"input": {"a": 1}}, "input"),
        ({"input": ["a"] * 2049}, "input"),
        ({"dimensions": 91}, "dimensions"),
        ({"dimensions": 0}, "dimensions"),
        ({"truncate_prompt_tokens": 2}, "truncate_prompt_tokens"),
        ({"encoding_format": "int8"}, "encoding_format"),
        ({"prompt_name": "query"}, "prompt_name"),
        ({"add_special_tokens": False}, "add_special_tokens"),
        ({"model": "chat"}, "model"),
    ],
)
def test_a_bad_request_names_its_field(application, fields, param):
    answer = application.ask("/v1/embeddings", {"input": "keys"} | fields)
    assert (answer.status, answer.error["param"]) == (400, param)


def test_a_request_goes_to_the_only_model_that_can_serve_it(application, server):
    cards = application.ask("/v1/models").json["data"]
    assert [each["task"] for each in cards] == ["generate", "embed", "score"]
    assert application.chat().json["model"] == "chat"
    assert "only makes embeddings" in application.chat(model="embedder").error["message"]
    assert application.embed("a", model="other").status == 404
    assert "no model that makes embeddings" in server.embed("a").error["message"]


def test_a_client_that_leaves_stops_its_work(application):
    scheduler = application.models.by_name["embedder"].engine.scheduler
    connection = application.send("/v1/embeddings", {"input": [[5] * CONTEXT] * 2048})
    (sequence,) = wait_until(lambda: list(scheduler.running))
    connection.close()
    wait_until(lambda: not scheduler.live)
    assert sequence.computed < sequence.length
    assert application.embed("keys").status == 200


def test_a_batch_file_can_ask_for_embeddings(embedder, direct, tmp_path):
    line = {"custom_id": "a", "method": "POST", "url": "/v1/embeddings", "body": {"input": TEXTS}}
    (tmp_path / "in").write_text(json.dumps(line))
    printed("run", embedder, "-i", tmp_path / "in", "-o", tmp_path / "out")
    data = json.loads((tmp_path / "out").read_text())["response"]["body"]["data"]
    assert np.array_equal(np.float32([each["embedding"] for each in data]), vectors(direct))
