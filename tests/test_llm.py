"""The public Python interface."""

import json

import jsonschema
import numpy as np
import pytest

import headway
from headway import LLM, SamplingParams
from tests.support.tools import SCHEMAS, TOOLS, template

HI = [{"role": "user", "content": "hi"}]
SEEDED = SamplingParams(seed=0, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny, kv_cache_size="16MiB")


def test_only_two_names_are_public():
    assert headway.__all__ == ["LLM", "SamplingParams"]


def test_every_form_of_prompt_gives_the_servers_reply(llm, server):
    (result,) = llm.generate("the keys", SEEDED)
    assert result.outputs[0].text == server.complete().json["choices"][0]["text"]
    ids = result.prompt_token_ids
    forms = [ids, np.array(ids), {"prompt": "the keys"}, {"prompt_token_ids": ids}]
    assert [each.outputs for each in llm.generate(forms, SEEDED)] == 4 * [result.outputs]


def test_each_conversation_may_have_its_own_params(llm):
    conversation = [{"role": "user", "content": "hi"}]
    each = [SamplingParams(max_tokens=n, n=n, ignore_eos=True, logprobs=1) for n in (1, 3)]
    short, long = llm.chat([conversation, conversation], each)
    assert short.prompt == "<s>[user] hi\n[assistant] "
    assert [len(output.token_ids) for output in short.outputs + long.outputs] == [1, 3, 3, 3]
    (output,) = short.outputs
    assert output.cumulative_logprob == output.logprobs[0][output.token_ids[0]].logprob


def test_mistakes_raise_value_errors_and_leave_it_usable(llm, tiny):
    with pytest.raises(ValueError, match="maximum context length"):
        llm.generate(["fine", [5] * 2000])
    with pytest.raises(ValueError, match="temperature"):
        SamplingParams(temperature=float("nan"))
    with pytest.raises(ValueError, match="no option tensor_parallel_size"):
        LLM(tiny, tensor_parallel_size=2)
    assert llm.generate([]) == []
    assert len(llm.generate("a", SEEDED)[0].outputs[0].token_ids) == 16


def test_structured_output_is_the_servers(llm, server):
    shape = {"regex": "[0-9]{5}"}
    params = SamplingParams(seed=0, structured_outputs=shape)
    (free, shaped) = llm.generate(["the keys"] * 2, [SEEDED, params])
    theirs = server.complete(structured_outputs=shape, ignore_eos=False).json["choices"][0]["text"]
    assert shaped.outputs[0].text == theirs != free.outputs[0].text
    assert theirs.isdecimal()
    params = SamplingParams(seed=0, structured_outputs={"choice": ["yes", "no"]})
    assert llm.chat(HI, params)[0].outputs[0].text in ("yes", "no")
    with pytest.raises(ValueError, match="regex"):
        llm.generate("a", SamplingParams(structured_outputs={"regex": "("}))


def test_required_tool_calls_fit_their_schemas(marked):
    llm = LLM(marked, chat_template=template("tagged"), kv_cache_size="16MiB")
    params = SamplingParams(seed=0, n=4, max_tokens=None)
    (result,) = llm.chat(HI, params, tools=TOOLS, tool_choice="required")
    assert "weather" in result.prompt
    for output in result.outputs:
        assert output.tool_calls
        for call in output.tool_calls:
            jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])
