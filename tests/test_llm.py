"""The public Python interface."""

import numpy as np
import pytest

import headway
from headway import LLM, SamplingParams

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
