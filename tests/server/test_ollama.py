"""Ollama's API, through its official client."""

import json

import numpy as np
import ollama
import pytest

from tests.support.encoders import CONTEXT
from tests.support.tools import THINKS, TOOLS, WEATHER, template

HI = [{"role": "user", "content": "hi"}]
OPTIONS = {"seed": 3, "num_predict": 12, "temperature": 0.9, "top_k": 50, "repeat_penalty": 1.2}
OSLO = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}\n</tool_call>'


def client_of(server):
    return ollama.Client(f"http://127.0.0.1:{server.port}")


@pytest.fixture(scope="module")
def client(application):
    return client_of(application)


def test_chat_and_generate_say_what_the_openai_route_says(application, client):
    same = {"seed": 3, "max_tokens": 12, "temperature": 0.9, "top_k": 50, "repetition_penalty": 1.2}
    theirs = application.chat(**same).json
    text = theirs["choices"][0]["message"]["content"]
    whole = client.chat("chat:latest", HI, options=OPTIONS)
    assert (whole.message.content, whole.done, whole.done_reason) == (text, True, "length")
    assert (whole.prompt_eval_count, whole.eval_count) == (theirs["usage"]["prompt_tokens"], 12)
    assert whole.total_duration >= whole.eval_duration > 0
    *parts, last = client.chat("chat", HI, options=OPTIONS, stream=True, logprobs=True)
    assert "".join(part.message.content for part in parts) == text
    assert sum(len(part.logprobs) for part in parts) == last.eval_count == 12
    assert last.done and not any(part.done for part in parts)
    assert client.generate("chat", "hi", options=OPTIONS).response == text
    raw = application.complete(prompt="hi", ignore_eos=False, **same).json["choices"][0]["text"]
    streamed = client.generate("chat", "hi", raw=True, options=OPTIONS, stream=True)
    assert "".join(part.response for part in streamed) == raw != text


def test_a_format_constrains_the_reply(client):
    schema = WEATHER | {"additionalProperties": False}
    reply = client.chat("chat", HI, format=schema, options={"seed": 0}).message.content
    assert json.loads(reply)["city"] in ("Oslo", "Lima")


def test_thoughts_and_calls_are_kept_apart_and_can_be_sent_back(serve, marked):
    server = serve(marked, chat_template=template("tagged", THINKS))
    client = client_of(server)
    server.will_say(f"<think>\nRain?\n</think>\n\n{OSLO}")
    message = client.chat("test", HI, tools=TOOLS, think=True).message
    assert (message.thinking.strip(), message.content) == ("Rain?", "")
    ((name, arguments),) = [(c.function.name, c.function.arguments) for c in message.tool_calls]
    assert (name, arguments) == ("weather", {"city": "Oslo", "days": 2})
    parts = list(client.chat("test", HI, tools=TOOLS, stream=True))
    assert [call for part in parts for call in part.message.tool_calls or ()] == message.tool_calls

    server.will_say("Wet.")
    history = [*HI, message, {"role": "tool", "tool_name": "weather", "content": "RAIN"}]
    assert client.chat("test", history, tools=TOOLS, think=False).message.content == "Wet."
    prompt = server.model.tokenizer.decode(server.gate.plans[-1][0].request.prompt.tolist())
    assert prompt.rindex("Oslo") < prompt.index("RAIN")
    assert {"tools", "thinking"} < set(client.show("test").capabilities)


def test_embeddings_have_unit_length_and_are_truncated_by_default(application, client):
    plain = np.array([each["embedding"] for each in application.embed(["of", "keys"]).json["data"]])
    unit = plain / np.linalg.norm(plain, axis=1, keepdims=True)
    np.testing.assert_allclose(client.embed("embedder", ["of", "keys"]).embeddings, unit, atol=1e-6)
    assert client.embeddings("embedder", "of").embedding == plain[0].tolist()
    assert client.embed("embedder", "keys " * 999).prompt_eval_count == CONTEXT
    with pytest.raises(ollama.ResponseError, match=r"input\[0\]"):
        client.embed("embedder", "keys " * 999, truncate=False)


def test_models_are_listed_and_described(application, client):
    names = ["chat", "embedder", "reranker"]
    assert [m.model for m in client.list().models] == [m.model for m in client.ps().models] == names
    shown = client.show("embedder")
    assert (shown.capabilities, shown.details.family) == (["embedding"], "bert")
    assert shown.modelinfo["bert.context_length"] == CONTEXT
    assert client.generate("chat").done_reason == "load"
    assert application.ask("/api/version").json["version"].count(".") == 2


@pytest.mark.parametrize(
    ("call", "status", "message"),
    [
        (lambda c: c.chat("llama3", HI), 404, "'llama3' does not exist"),
        (lambda c: c.chat("chat", HI, options={"mirostat": 2}), 400, "mirostat"),
        (lambda c: c.chat("chat", [{**HI[0], "images": [b"\x89PNG"]}]), 400, "cannot see"),
        (lambda c: c.generate("chat", "a", context=[1]), 400, "context"),
        (lambda c: c.generate("chat", "a", suffix="b"), 400, "filling in"),
        (lambda c: c.generate("chat", keep_alive=0), 400, "unload"),
        (lambda c: c.pull("llama3"), 404, "operator"),
    ],
)
def test_a_refusal_reaches_the_client_as_its_own_error(client, call, status, message):
    with pytest.raises(ollama.ResponseError, match=message) as error:
        call(client)
    assert (error.value.status_code, type(error.value.error)) == (status, str)


def test_a_cache_salt_keeps_prefixes_apart(serve):
    server, hits = serve(), []
    for salt in ("a", "b", "b"):
        body = {"prompt": "word " * 20, "raw": True, "options": {"num_predict": 1}}
        assert server.ask("/api/generate", body | {"cache_salt": salt}).status == 200
        hits.append(server.metric("vllm:prefix_cache_hits_total") > 0)
    assert hits == [False, False, True]
