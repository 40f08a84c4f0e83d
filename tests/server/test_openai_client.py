"""The official client against SmolLM2's real weights."""

import openai
import pytest

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
COUNTING = {"model": "test", "prompt": "1, 2, 3, 4,", "temperature": 0, "max_tokens": 15}


@pytest.fixture
def client(smol_server):
    return smol_server.openai


def streamed(client, **fields):
    return [chunk.choices[0] for chunk in client.completions.create(**fields, stream=True)]


def test_chat_whole_and_streamed(client):
    request = {"model": "test", "messages": QUESTION, "temperature": 0}
    whole = client.chat.completions.create(**request)
    (choice,) = whole.choices
    assert "Paris" in choice.message.content
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")

    *chunks, last = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(delta.content for delta in deltas) == choice.message.content
    assert [delta.role for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    assert deltas[0].content
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert len(chunks) == last.usage.completion_tokens == whole.usage.completion_tokens
    assert last.usage.total_tokens == whole.usage.prompt_tokens + len(chunks)
    assert last.usage.prompt_tokens_details.cached_tokens == 32


def test_none_of_a_stop_string_that_spans_tokens_is_sent(client):
    chunks = streamed(client, **COUNTING, stop=["6, 7"])
    assert [chunk.text for chunk in chunks] == [" ", "5", ",", " ", "", "", "", ""]
    assert chunks[-1].finish_reason == "stop"
    whole = client.completions.create(**COUNTING, stop="6, 7")
    assert (whole.choices[0].text, whole.usage.completion_tokens) == (" 5, ", 8)


@pytest.mark.parametrize("stop", ["6, 8", "9, and more"])
def test_held_back_text_is_sent_when_the_match_never_completes(client, stop):
    chunks = streamed(client, **COUNTING, stop=[stop])
    assert "".join(chunk.text for chunk in chunks) == " 5, 6, 7, 8, 9,"
    assert (len(chunks), chunks[-1].finish_reason) == (15, "length")


def test_models_and_errors(client):
    assert [model.id for model in client.models.list()] == ["test"]
    assert client.models.retrieve("test").max_model_len == 8192
    with pytest.raises(openai.NotFoundError, match="This server has 'test'"):
        client.chat.completions.create(model="other", messages=QUESTION)
    with pytest.raises(openai.BadRequestError) as refusal:
        streamed(client, model="test", prompt=[5] * 8192)
    assert refusal.value.code == "context_length_exceeded"
    assert refusal.value.body["message"].startswith(
        "This model's maximum context length is 8192 tokens."
    )
