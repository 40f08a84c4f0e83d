"""Bad input gets a refusal in OpenAI's shape that names its cause, and harms nobody."""

import http.client

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headway.server.bodies import CompletionBody
from headway.server.protocols.chat_body import ChatBody
from tests.support.servers import Answer

OUTSIDE = 301
COMPLETIONS = [
    ("prompt", ""),
    ("prompt", []),
    ("prompt", [[]]),
    ("prompt", ["fine", ""]),
    ("prompt", None),
    ("prompt", 7),
    ("prompt", [OUTSIDE]),
    ("prompt", [[1], [-1]]),
    ("prompt", [1.5]),
    ("prompt", [True]),
    ("prompt", ["a"] * 257),
    ("stop_token_ids", [OUTSIDE]),
    ("logit_bias", {OUTSIDE: 1}),
    ("logit_bias", {-1: 1}),
    ("logit_bias", {"word": 1}),
    ("logit_bias", {5: 101}),
    ("seed", 2**64),
    ("temperature", -1),
    ("temperature", "warm"),
    ("top_p", 1.1),
    ("top_k", -2),
    ("repetition_penalty", 0),
    ("n", 0),
    ("n", 129),
    ("max_tokens", -1),
    ("logprobs", 21),
    ("stop", ["x"] * 33),
    ("stop", "x" * 257),
    ("user", "x" * 257),
    ("timeout", 0),
    ("best_of", 3),
    ("suffix", "end"),
    ("use_beam_search", True),
]
CHATS = [
    ("messages", []),
    ("messages", "hello"),
    ("messages", [{"role": "king", "content": "x"}]),
    ("messages", [{"role": "user"}]),
    ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]),
    ("top_logprobs", 2),
    ("max_tokens", 0),
    ("audio", {"voice": "x"}),
]
json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.sampled_from([2**31, 2**63, 10**400, 1e308, 1e-320, -0.0, 0.5])
    | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)


def label(value):
    return str(value)[:30]


def assert_refused(answer, status, named):
    assert answer.status == status
    assert answer.error.keys() == {"message", "type", "param", "code"}
    assert named in f"{answer.error['param']} {answer.error['message']}"


@pytest.mark.parametrize(("field", "value"), COMPLETIONS, ids=label)
def test_a_bad_completion_gets_400_before_any_stream(server, field, value):
    assert_refused(server.complete(**{field: value}, stream=True), 400, field)


@pytest.mark.parametrize(("field", "value"), CHATS, ids=label)
def test_a_bad_chat_gets_400(server, field, value):
    assert_refused(server.chat(**{field: value}), 400, field)


@pytest.mark.parametrize("prompt", [[5] * 1024, "x" * 2000, "x" * 3_000_000], ids=len)
def test_a_prompt_that_can_never_fit(server, prompt):
    named = "This model's maximum context length is 1024 tokens"
    assert_refused(server.complete(prompt=prompt), 400, named)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"prompt": "x"',
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "x", "temperature": NaN}',
        b'{"prompt": "x", "deep": ' + b"[" * 100_000 + b"]" * 100_000 + b"}",
    ],
    ids=label,
)
def test_a_body_that_is_not_a_json_object(server, body):
    assert_refused(server.ask("/v1/completions", body), 400, "JSON")


def test_an_oversized_body_is_refused_before_it_is_sent(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=10)
    connection.request("POST", "/v1/completions", headers={"Content-Length": str(2**30)})
    assert_refused(Answer(connection), 413, "4 MiB")


def test_other_routes(server):
    assert_refused(server.ask("/detokenize", {"tokens": [OUTSIDE]}), 400, "tokens")
    assert_refused(server.ask("/tokenize", {}), 400, "prompt")
    assert_refused(server.ask("/v1/images/edits", {}), 404, "Images are not supported")
    assert_refused(server.ask("/v1/completions"), 405, "GET")


@settings(max_examples=600)
@given(
    field=st.sampled_from(sorted(CompletionBody.model_fields | ChatBody.model_fields)),
    value=json_values,
)
def test_no_value_in_any_field_breaks_the_server(server, field, value):
    for ask in (server.complete, server.chat):
        answer = ask(**{"max_tokens": 2, field: value})
        assert answer.status in (200, 400, 404, 504), answer.text
        assert answer.events if answer.text.startswith("data:") else answer.json
