"""What a trace keeps of prefixes, what it gives away, and the memory that reading one takes."""

import json
import random
import subprocess
import sys
from base64 import b64encode
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headway.simulator.replica import Prompts
from headway.workloads.traces import read_trace
from tests.planning.test_plan import PROFILE
from tests.support.commands import as_json, refusal
from tests.support.engines import random_prompt
from tests.support.servers import wait_until

HERE = Path(__file__).parent


def common_length(first, second):
    pairs = list(zip(first, second, strict=False))
    return next((at for at, (a, b) in enumerate(pairs) if a != b), len(pairs))


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=2, max_size=12))
def test_made_up_prompts_share_exactly_what_the_recorded_ones_did(tmp_path_factory, prompts):
    trace = tmp_path_factory.mktemp("trace") / "trace"
    lines = [
        {"timestamp": at, "input_length": 512 * len(ids), "output_length": 1, "hash_ids": ids}
        for at, ids in enumerate(prompts)
    ]
    trace.write_text("\n".join(map(json.dumps, lines)))
    maker = Prompts()
    made = [maker.tokens(request, n)[::512] for n, request in enumerate(read_trace(trace))]
    for one in range(len(prompts)):
        for other in range(one):
            expected = common_length(prompts[one], prompts[other])
            assert common_length(made[one], made[other]) == expected


@pytest.mark.parametrize("pages", [16, 400])
def test_simulated_hits_are_the_servers_for_private_and_shared_prefixes(
    serve, tiny, tmp_path, pages
):
    trace, rng, pool = tmp_path / "trace", random.Random(0), pages * 6144
    server = serve(trace=trace, kv_cache_size=pool)
    talks = [random_prompt(48, seed % 2) + random_prompt(20, 10 + seed) for seed in range(8)]
    prompt_tokens = cached = 0
    for turn in range(24):
        talk = talks[turn if turn < 8 else rng.randrange(8)]
        word = 100 + turn
        answer = server.complete(prompt=talk, max_tokens=20, logit_bias={word: 100}).json
        prompt_tokens += len(talk)
        cached += answer["usage"]["prompt_tokens_details"]["cached_tokens"]
        talk += [word] * 20 + random_prompt(5, 100 + turn)
    wait_until(lambda: trace.read_text().count('"request"') == 24)
    replay = ["--workload", trace, "--concurrency", 1, "--kv-cache-size", pool]
    simulated = as_json("simulate", "--profile", "unit", "--model", tiny, *replay)
    assert simulated["cache_hit_rate"] == pytest.approx(cached / prompt_tokens)
    assert (cached / prompt_tokens > 0.7) == (pages == 400)


def test_hashes_match_only_within_one_run_and_one_salt(serve, tmp_path):
    trace, prompt = tmp_path / "trace", random_prompt(40)
    first = serve(trace=trace)
    for salt in ("a", "a", "b"):
        first.complete(prompt=prompt, max_tokens=1, cache_salt=salt)
    serve(trace=trace).complete(prompt=prompt, max_tokens=1, cache_salt="a")
    wait_until(lambda: trace.read_text().count('"request"') == 4)
    records = map(json.loads, trace.read_text().splitlines())
    blocks = [record["blocks"] for record in records if record["type"] == "request"]
    assert [blocks.index(each) for each in blocks] == [0, 0, 2, 3]


def test_version_1_opens_with_a_warning_about_its_prefixes(caplog):
    requests = read_trace(HERE / "trace-v1.jsonl")
    assert [request[1:4] for request in requests] == [(40, 3, ()), (41, 2, ((0, 32),))]
    assert "does not say which prefixes" in caplog.text


@pytest.mark.parametrize("version", [2, 3])
def test_later_versions_as_they_were_first_written_open(caplog, version):
    first, second = read_trace(HERE / f"trace-v{version}.jsonl")
    assert [first[1:4], second[1:4]] == [(40, 3, ()), (41, 2, ((first.name, 32),))]
    assert not caplog.text


def test_two_servers_that_write_at_once_keep_their_own_prefixes(serve, tmp_path):
    trace = tmp_path / "trace"
    old, new = serve(trace=trace), serve(trace=trace)
    for count, (server, token) in enumerate([(old, 5), (new, 6), (old, 5), (new, 6)], 1):
        server.complete(prompt=[token] * (39 + count), max_tokens=1)
        wait_until(lambda count=count: trace.read_text().count('"request"') == count)
    by_length = {request[1]: request for request in read_trace(trace)}
    for later in (42, 43):
        assert by_length[later][3] == ((by_length[later - 2].name, 32),)


def test_calibrate_fits_a_running_servers_trace(serve, tiny, tmp_path):
    trace, profile = tmp_path / "trace", tmp_path / "profile.json"
    server = serve(trace=trace, quantization="int8", kv_cache_size=64 * 6144, speculation=False)
    fitting = ["calibrate", "--trace", trace, "-o", profile]
    assert "has no run of 30 steps" in refusal(*fitting)
    for length in (5, 60, 200):
        server.complete(prompt=random_prompt(length), max_tokens=40)
    with trace.open("a") as file:
        file.write('{"type": "st')
    fitted = as_json(*fitting)
    assert (fitted["model"], fitted["quantization"]) == (str(tiny), "int8")
    assert (fitted["pool_bytes"], fitted["error"]["steps"]) == (64 * 6144, 32)
    assert as_json("simulate", "--profile", profile, "--reply-tokens", 9)["completed"] == 100
    assert "not made with --quantization int4" in refusal(*fitting, "--quantization", "int4")
    assert "overwritten" in refusal(*fitting, "-o", trace)


def own_lines(rng):
    yield (HERE / "trace-v2.jsonl").read_text().splitlines()[0]
    shared = b64encode(rng.randbytes(60)).decode()
    for at in range(10**6):
        blocks = shared + b64encode(rng.randbytes(120)).decode()
        yield (
            f'{{"type": "request", "arrived_at": {at}, "prompt_tokens": 470, "output_tokens": 20, '
            f'"priority": 0, "finish": "stop", "user": "u{at % 999}", "blocks": "{blocks}"}}'
        )


def mooncake_lines(rng):
    for at in range(10**6):
        ids = [0, *range(8 * at + 1, 8 * at + 8)]
        yield f'{{"timestamp": {at}, "input_length": 4000, "output_length": 9, "hash_ids": {ids}}}'


def table_lines(rng):
    yield "arrived_at,num_prefill_tokens,num_decode_tokens"
    yield from (f"{at},{rng.randint(300, 999)},20" for at in range(10**6))


@pytest.mark.slow
@pytest.mark.parametrize("lines", [own_lines, mooncake_lines, table_lines])
def test_a_million_lines_take_under_300_mb(tmp_path, lines):
    trace = tmp_path / "trace"
    with trace.open("w") as file:
        file.writelines(f"{line}\n" for line in lines(random.Random(0)))
    flags = ["--profile", PROFILE, "--workload", trace, "--requests", "50"]
    # The system's own count of a child's peak includes that of its parent.
    peak = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
    command = [sys.executable, "-c", f"{peak}; from headway.cli.main import main; main()"]
    status = subprocess.check_output([*command, "simulate", *flags], text=True)
    trace.unlink()
    print(status[status.index("VmHWM") :].splitlines()[0])
    assert int(status.split("VmHWM:")[1].split()[0]) * 1024 < 300e6
