"""What each field of a request does."""

import pytest
import transformers

from benchmarks.fidelity import log_softmax, oracle_logits
from headway.server.bodies import CompletionBody
from headway.server.protocols.chat_body import ChatBody
from tests.support.checkpoints import BOS, EOS
from tests.support.engines import random_prompt


def texts(answer):
    assert answer.status == 200, answer.text
    return [choice["text"] for choice in answer.json["choices"]]


def ending(answer):
    return answer.json["usage"]["completion_tokens"], answer.json["choices"][0]["finish_reason"]


def test_prompts_as_text_token_ids_or_lists_of_either(server):
    words = ["the keys", "and the values"]
    ids = [server.ask("/tokenize", {"prompt": text}).json["tokens"] for text in words]
    expected = [texts(server.complete(prompt=text))[0] for text in words]
    assert texts(server.complete(prompt=ids[0])) == expected[:1]
    assert texts(server.complete(prompt=words)) == texts(server.complete(prompt=ids)) == expected


def test_n_choices_of_each_prompt_stream_to_the_same_texts(server):
    request = {"prompt": ["a", "the cache"], "n": 3, "max_tokens": 20}
    whole = server.complete(**request)
    assert len(set(texts(whole))) == 6
    assert whole.json["usage"]["completion_tokens"] == 120
    joined = [""] * 6
    for event in server.complete(**request, stream=True).events:
        joined[event["choices"][0]["index"]] += event["choices"][0]["text"]
    assert joined == texts(whole)


def test_a_seed_repeats_and_no_seed_does_not(server):
    replies = [texts(server.complete(seed=seed))[0] for seed in (1, 1, 2**64 - 1, None, None)]
    assert replies[0] == replies[1]
    assert len(set(replies)) == 4


@pytest.mark.parametrize(
    "fields", [{"temperature": 1e-30}, {"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}], ids=str
)
def test_the_narrowest_settings_give_the_greedy_text(server, fields):
    greedy = texts(server.complete(temperature=0))
    assert texts(server.complete(**fields, logprobs=2)) == greedy != texts(server.complete())


@pytest.mark.parametrize(
    "penalty", [{"repetition_penalty": 100}, {"presence_penalty": 2}, {"frequency_penalty": 2}]
)
def test_penalties_reduce_repeats(server, penalty):
    def distinct(**fields):
        answer = server.complete(temperature=0, max_tokens=100, logprobs=0, **fields)
        return len(set(answer.json["choices"][0]["logprobs"]["tokens"]))

    assert distinct(**penalty) > distinct()


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"logit_bias": {EOS: 100}}, (1, "stop")),
        ({"logit_bias": {EOS: 100}, "min_tokens": 5}, (6, "stop")),
        ({"logit_bias": {EOS: 100}, "ignore_eos": True}, (16, "length")),
        ({"logit_bias": {50: 100}, "stop_token_ids": [50]}, (1, "stop")),
        ({"logit_bias": {50: 100}, "max_tokens": 3}, (3, "length")),
        ({"logit_bias": {50: 100}, "max_completion_tokens": 4}, (4, "length")),
        ({"logit_bias": {50: 100}, "prompt": [5] * 1020, "max_tokens": 10**9}, (4, "length")),
    ],
    ids=lambda value: str(value)[:70],
)
def test_where_a_reply_ends(server, fields, expected):
    assert ending(server.complete(**{"ignore_eos": False} | fields)) == expected


def test_echo_scores_each_prompt_token_even_when_the_prompt_is_cached(server, tiny):
    prompt = random_prompt(50)
    server.complete(prompt=prompt)
    assert server.complete(prompt=prompt).json["usage"]["prompt_tokens_details"]["cached_tokens"]
    expected = log_softmax(oracle_logits(tiny, [prompt])[0])[range(49), prompt[1:]]
    for max_tokens in (0, 2):
        answer = server.complete(prompt=prompt, echo=True, logprobs=1, max_tokens=max_tokens)
        logprobs = answer.json["choices"][0]["logprobs"]
        assert {len(column) for column in logprobs.values()} == {50 + max_tokens}
        assert logprobs["token_logprobs"][0] is None
        assert logprobs["token_logprobs"][1:50] == pytest.approx(expected, abs=0.03)


def test_echo_offsets_point_at_each_token(server):
    (choice,) = server.complete(prompt="the keys", echo=True, logprobs=0, max_tokens=0).json[
        "choices"
    ]
    assert choice["text"] == "the keys"
    pairs = zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True)
    assert all(choice["text"].startswith(token, at) for token, at in list(pairs)[1:])


def test_split_characters_stream_whole_and_logprobs_carry_their_real_bytes(server):
    request = {"max_tokens": 300, "logprobs": True, "top_logprobs": 2, "ignore_eos": True}
    request["logit_bias"] = {BOS: -100, EOS: -100}
    (whole,) = server.chat(**request).json["choices"]
    chunks = [event["choices"][0] for event in server.chat(**request, stream=True).events]
    text, entries = whole["message"]["content"], whole["logprobs"]["content"]
    assert any(127 < ord(character) < 0xFFFD for character in text)
    assert "".join(chunk["delta"]["content"] for chunk in chunks) == text
    assert [chunk["logprobs"]["content"] for chunk in chunks] == [[entry] for entry in entries]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode(errors="replace") == text
    assert {len(entry["top_logprobs"]) for entry in entries} == {2}


def test_null_means_omitted_and_unknown_fields_are_ignored(server):
    extras = {"functions": None, "metadata": {"a": 1}, "never_heard_of": 1}
    for ask, body in ((server.complete, CompletionBody), (server.chat, ChatBody)):
        given = {"prompt", "messages", "seed", "max_tokens", "ignore_eos"}
        nulls = dict.fromkeys(body.model_fields.keys() - given)
        assert ask(**nulls, **extras).json["choices"] == ask().json["choices"]


def test_text_parts_and_earlier_tool_calls_reach_the_template(server):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": t} for t in ("the ", "keys")]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
    ]
    tokens = server.ask("/tokenize", {"messages": messages}).json["tokens"]
    assert server.ask("/detokenize", {"tokens": tokens}).json["prompt"] == (
        '<s>[user] the keys\n[assistant] {"name": "f", "arguments": {"x": 1}}\n'
        "[tool] 2\n[assistant] "
    )
    assert server.chat(messages=messages).json["usage"]["prompt_tokens"] == len(tokens)


def test_there_is_one_bos_whoever_writes_it(server, tiny):
    messages = [{"role": "user", "content": "hi"}]
    oracle = transformers.AutoTokenizer.from_pretrained(tiny)
    expected = oracle.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    rendered = oracle.decode(expected)
    for body in ({"messages": messages}, {"prompt": rendered}, {"prompt": rendered[3:]}):
        assert server.ask("/tokenize", body).json["tokens"] == expected
    assert expected.count(BOS) == 1
