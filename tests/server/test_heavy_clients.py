"""Work outside the step has a bound, an owner, a deadline and a way to cancel it."""

import asyncio
import json
import re
import select
import socket
import threading
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

from headway import LLM, SamplingParams
from headway.core.request import Tenant
from headway.server.workers import Level, Workers
from headway.text.grammars import guide
from tests.support.servers import Answer, process_server, wait_until

CHAIN = "root ::= r0\n" + "".join(f'r{i} ::= "a" r{i + 1}\n' for i in range(5000)) + 'r5000 ::= "b"'
OPTIONAL = {"type": "object", "properties": {f"p{i}": {"type": "null"} for i in range(4300)}}
LONG_TEXT = "the keys and the values " * 170_000
WIDE = {"n": 128, "logprobs": True, "top_logprobs": 20, "max_tokens": 400, "ignore_eos": True}
HELLO = [{"role": "user", "content": "hi"}]


def unanswered(connections):
    ready, _, _ = select.select([each.sock for each in connections], [], [], 0)
    return len(connections) - len(ready)


def busy_compilers():
    children = psutil.Process().children()
    return [child for child in children if child.status() == psutil.STATUS_RUNNING]


def test_costly_grammars_hold_up_neither_plain_requests_nor_cheap_grammars(server):
    heavy = [server.start(structured_outputs={"grammar": CHAIN}) for _ in range(8)]
    assert server.complete().status == 200
    assert server.complete(structured_outputs={"regex": "a+"}).status == 200
    assert unanswered(heavy) >= 2
    assert "too complex" in Answer(select_first(heavy)).error["message"]
    wait_until(busy_compilers)
    for connection in heavy:
        connection.close()
    wait_until(lambda: not busy_compilers())
    # This would otherwise wait for the six or seven that were left.
    long_but_cheap = {"choice": ["a" * 20_000, "b"]}
    assert server.complete(structured_outputs=long_but_cheap, timeout=5).status == 200


def select_first(connections):
    (ready, *_), _, _ = select.select([each.sock for each in connections], [], [], 60)
    return next(each for each in connections if each.sock is ready)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "a", "structured_outputs": {"grammar": CHAIN}}),
        ("/v1/completions", {"prompt": "a", "structured_outputs": {"json": OPTIONAL}}),
        ("/tokenize", {"prompt": LONG_TEXT}),
    ],
    ids=["chain", "schema", "text"],
)
def test_a_timeout_reaches_preparation(server, path, body):
    answer = server.ask(path, body | {"timeout": 0.2})
    assert (answer.status, answer.error["code"]) == (504, "timeout")
    assert "timeout of 0.2 s" in answer.error["message"]
    assert server.metric("headway:refusals_total", cause="timeout")


def test_the_servers_own_timeout_reaches_preparation_too(serve):
    assert serve(request_timeout=0.2).ask("/tokenize", {"prompt": LONG_TEXT}).status == 504


def noting(events):
    from headway.server.preparer import Preparer

    run = Preparer.run

    async def noted(*arguments):
        events.append("begun")
        try:
            return await run(*arguments)
        finally:
            events.append("ended")

    return noted


def test_tokenising_stops_when_its_client_leaves_and_tenants_take_turns(serve, monkeypatch):
    server, begun, go_on = serve(), [], threading.Event()
    encode = server.model.tokenizer.encode_in_parts

    def watched(text, special):
        begun.append([text[0], 0])
        go_on.wait(60)
        for part in encode(text, special):
            begun[-1][1] += len(part)
            yield part

    monkeypatch.setattr(server.model.tokenizer, "encode_in_parts", watched)
    connections, queued = [], []
    monkeypatch.setattr("headway.server.preparer.Preparer.run", noting(queued))
    for letter, user in zip("abcd", ["flood", "flood", "flood", "other"], strict=True):
        connections.append(server.send("/tokenize", {"prompt": letter * 20_000, "user": user}))
        wait_until(lambda: begun and queued.count("begun") == len(connections))
    connections[0].close()
    wait_until(lambda: "ended" in queued)
    go_on.set()
    assert [Answer(each).json["count"] for each in connections[1:]] == [20_001] * 3
    assert begun == [["a", 0], ["b", 20_001], ["d", 20_001], ["c", 20_001]]


def test_many_user_names_give_a_key_no_more_turns_at_being_prepared():
    async def order_of_jobs():
        workers, order = Workers("test", Level(1, 60)), []
        tenants = [*(Tenant("flood", str(n)) for n in range(4)), Tenant("other")]
        await asyncio.gather(*(workers.run(partial(order.append, t.key), t, 1) for t in tenants))
        return order

    assert asyncio.run(order_of_jobs()) == ["flood", "flood", "other", "flood", "flood"]


def test_an_unused_field_may_be_large_but_a_used_one_has_a_limit(server):
    many = [[]] * 300_000
    assert server.complete(unused=many).json["choices"] == server.complete().json["choices"]
    assert server.chat(metadata=many).status == 200
    answer = server.chat(messages=[HELLO[0] | {"extra": many}])
    assert answer.status == 413
    assert "262144 strings, arrays and objects" in answer.error["message"]
    brackets_in_text = '[{\\"' * 150_000
    assert server.chat(messages=[HELLO[0] | {"extra": brackets_in_text}]).status == 200


def test_a_failure_in_a_grammar_ends_its_request(serve, monkeypatch):
    def fail(*_):
        raise BaseException("as a panic in Rust is raised")

    server = serve()
    monkeypatch.setattr(guide.MatcherGuide, "take", fail)
    answer = server.complete(structured_outputs={"regex": "[a-z]{30}"}, timeout=30)
    assert answer.status == 500
    assert server.scheduler.cache.pool.held == 0
    assert server.complete().status == 200


def test_one_requests_masks_do_not_fill_the_threads_and_end_with_it(serve, monkeypatch):
    server, take, stuck, go_on = serve(), guide.MatcherGuide.take, [], threading.Event()

    def take_slowly(self, tokens):
        if "x{9}" in self.grammar.source:
            stuck.append(self)
            go_on.wait(60)
        take(self, tokens)

    monkeypatch.setattr(guide.MatcherGuide, "take", take_slowly)
    heavy = server.hold(structured_outputs={"regex": "x{9}"}, n=16)
    wait_until(lambda: stuck)
    assert server.complete(structured_outputs={"regex": "[a-z]{30}"}, timeout=20).status == 200
    heavy.close()
    wait_until(lambda: not server.scheduler.live)
    go_on.set()
    assert server.complete(structured_outputs={"regex": "[a-z]{30}"}).status == 200
    assert len(stuck) == 1


def test_a_matcher_that_is_made_again_allows_the_same_tokens(server, monkeypatch):
    pattern = "([a-f]{2,5}[0-9]){6}"
    asked = {"structured_outputs": {"regex": pattern}, "max_tokens": 40, "n": 3}
    expected = server.complete(**asked).json["choices"]
    monkeypatch.setattr(guide, "REBUILD_SECONDS", 0)
    assert server.complete(**asked).json["choices"] == expected
    assert all(re.fullmatch(pattern, choice["text"]) for choice in expected)


def test_logprobs_that_waited_in_a_file_are_whole_and_in_order(server, tiny, monkeypatch):
    monkeypatch.setattr("headway.server.spool.MEMORY_BYTES", 700)
    asked = {"n": 3, "logprobs": 2, "max_tokens": 30, "ignore_eos": True, "seed": 0}
    prompt = list(range(2, 50))
    llm = LLM(tiny, kv_cache_size="16MiB")
    (result,) = llm.generate(prompt, SamplingParams(**asked, prompt_logprobs=2))
    scored = [
        entry[t].logprob for t, entry in zip(prompt[1:], result.prompt_logprobs[1:], strict=True)
    ]
    whole = server.complete(prompt=prompt, echo=True, **asked).json["choices"]
    events = server.complete(prompt=prompt, echo=True, stream=True, **asked).events
    for output, choice in zip(result.outputs, whole, strict=True):
        drawn = [
            entry[t].logprob for t, entry in zip(output.token_ids, output.logprobs, strict=True)
        ]
        assert choice["logprobs"]["token_logprobs"] == [None, *scored, *drawn]
        chunks = [each["choices"][0] for each in events]
        own = [chunk["logprobs"] for chunk in chunks if chunk["index"] == output.index]
        for name, values in choice["logprobs"].items():
            assert [value for chunk in own for value in chunk[name]] == values


def test_an_answer_past_the_limit_on_waiting_bytes_is_refused(server, monkeypatch):
    monkeypatch.setattr("headway.server.spool.MEMORY_BYTES", 1000)
    monkeypatch.setattr("headway.server.spool.MAX_SPOOLED_BYTES", 10_000)
    answer = server.complete(logprobs=20, max_tokens=500)
    assert answer.status == 400
    assert "fewer choices or logprobs" in answer.error["message"]


def peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024


def wide_chat(server):
    choices = server.chat(**WIDE).json["choices"]
    assert [len(choice["logprobs"]["content"]) for choice in choices] == [400] * 128


def paused_stream(server):
    paused = server.send("/v1/chat/completions", {"messages": HELLO, "stream": True, **WIDE})
    paused.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    wait_until(lambda: server.metric("vllm:generation_tokens_total") >= 128 * 400, pause=0.5)
    assert Answer(paused).text.count('"top_logprobs"') == 128 * 400


def unused_fields(server):
    body = json.dumps({"prompt": "a", "max_tokens": 900, "ignore_eos": True}).encode()
    body = body[:-1] + b', "unused": [' + b"[]," * 1_390_000 + b"[]]}"
    connections = [server.send("/v1/completions", body) for _ in range(12)]
    assert [Answer(connection).status for connection in connections] == [200] * 12


def long_text(server):
    tokens = server.ask("/tokenize", {"prompt": LONG_TEXT, "add_special_tokens": False}).json
    # As JSON, the tokens take more room than one body has.
    thirds = [part.tolist() for part in np.array_split(tokens["tokens"], 3)]
    texts = [server.ask("/detokenize", {"tokens": third}).json["prompt"] for third in thirds]
    assert "".join(texts) == LONG_TEXT


@pytest.mark.slow
@pytest.mark.parametrize("client", [wide_chat, paused_stream, unused_fields, long_text])
def test_a_heavy_client_takes_little_memory(tiny, tmp_path, client):
    with process_server(tiny, tmp_path / "log", "--kv-cache-size", "16MiB") as server:
        assert server.chat().status == 200
        before = peak_megabytes(server.process)
        client(server)
        assert peak_megabytes(server.process) - before < 16 + 64
