"""Fill-in-the-middle, through `suffix`."""

import pytest

from tests.support.checkpoints import byte_tokenizer, write_checkpoint, write_tokenizer

MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>"]


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    folder, tokenizer = write_checkpoint(tmp_path_factory.mktemp("coder")), byte_tokenizer()
    tokenizer.add_tokens(MARKERS)
    write_tokenizer(folder, tokenizer)
    return folder


def test_the_model_is_asked_for_the_middle_and_stops_at_its_end(serve, coder):
    server = serve(coder)
    tokenizer = server.model.tokenizer
    prefix, suffix, middle, _ = (tokenizer.added_ids[each] for each in MARKERS)
    asked = {"model": "test", "prompt": "def f(", "suffix": "): <|fim_middle|>"}
    server.will_say("x, y<|fim_pad|>more")
    (choice,) = server.openai.completions.create(**asked).choices
    assert (choice.text, choice.finish_reason) == ("x, y", "stop")
    prompt = server.gate.plans[-1][0].request.prompt.tolist()
    assert tokenizer.decode(prompt).endswith(
        "<|fim_prefix|>def f(<|fim_suffix|>): <|fim_middle|><|fim_middle|>"
    )
    assert [each for each in prompt if each in (prefix, suffix, middle)] == [prefix, suffix, middle]
    assert server.ask("/api/generate", asked | {"stream": False}).json["response"] == "x, y"
    assert server.gate.plans[-1][0].request.prompt.tolist() == prompt


def test_a_model_without_the_tokens_says_so(server):
    assert server.complete(suffix="b").error["param"] == "suffix"
