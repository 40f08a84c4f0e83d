"""Traces as people save them, and the generators."""

import json
import statistics
from itertools import pairwise

import pytest

from headway.core.errors import OptionError
from headway.workloads.options import WorkloadOptions, make_workload
from headway.workloads.traces import read_trace
from tests.support.servers import wait_until

EXPECTED = [(0, 600, 7), (1.5, 30, 40)]
AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n"
    "2023-11-16 23:59:59.0000000,600,7\n2023-11-17 00:00:00.5000000,30,40\n"
)
VIDUR = "arrived_at,num_prefill_tokens,num_decode_tokens\n2.0,600,7\n3.5,30,40\n"
MOONCAKE = (
    '{"timestamp": 0, "input_length": 600, "output_length": 7, "hash_ids": [4, 5]}\n'
    '{"timestamp": 1500, "input_length": 30, "output_length": 40, "hash_ids": [4]}\n'
)
TABLES = {
    "azure": AZURE,
    "vidur": VIDUR,
    "burstgpt": (
        "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
        "5,ChatGPT,600,7,607,API log\n6,GPT-4,9,0,9,API log\n6.5,GPT-4,30,40,70,API log\n"
    ),
    "later burstgpt": (
        "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens\n"
        "5,,3,ChatGPT,600,7,607\n6.5,abc,2,GPT-4,30,40,70\n"
    ),
}
SAVINGS = {
    "clean": lambda text: text,
    "BOM and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "semicolons": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "capitals and spaces": lambda text: text.upper().replace(",", ", "),
    "title and blank rows": lambda text: "My trace,,\n\n" + text.replace("\n", "\n,,\n"),
    "quoted": lambda text: "\n".join('"' + l.replace(",", '","') + '"' for l in text.splitlines()),  # noqa: E741
    "unsorted": lambda text: "\n".join(text.splitlines()[:1] + text.splitlines()[:0:-1]),
}


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "trace").write_bytes(text.encode(encoding))
    return read_trace(tmp_path / "trace")


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("table", TABLES)
def test_every_table_however_it_was_saved(tmp_path, table, saving):
    assert [r[:3] for r in read(tmp_path, SAVINGS[saving](TABLES[table]))] == EXPECTED


@pytest.mark.parametrize("saving", ["clean", "BOM and CRLF"])
def test_mooncake_keeps_its_shared_blocks(tmp_path, saving):
    requests = read(tmp_path, SAVINGS[saving](MOONCAKE))
    assert [request[:3] for request in requests] == EXPECTED
    assert [request.shared for request in requests] == [(), ((requests[0].name, 30),)]


def test_sharegpt_gives_each_first_exchange(tmp_path):
    turns = [("gpt", 99), ("human", 40), ("gpt", 80), ("human", 99)]
    conversation = [{"from": who, "value": "x" * length} for who, length in turns]
    text = json.dumps([{"conversations": conversation}, {"conversations": []}], indent=1)
    assert [request[:3] for request in read(tmp_path, text)] == [(0, 10, 20)]


def test_a_servers_own_trace_replays_its_requests(serve, tmp_path):
    trace = tmp_path / "trace.jsonl"
    for prompts in ((40, 41), (9,)):
        server = serve(trace=trace)
        for length in prompts:
            server.complete(prompt=[5] * length, max_tokens=length // 4, user="u", priority=2)
    wait_until(lambda: trace.read_text().count('"request"') == 3)
    assert [request[1:6] for request in read_trace(trace)] == [
        (40, 10, (), "u", 2),
        (41, 10, ((1, 32),), "u", 2),
        (9, 2, (), "u", 2),
    ]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", "no header"),
        ("a,b\n1,2", "ContextTokens"),
        (VIDUR.splitlines()[0], "no requests"),
        (VIDUR + "4,many,3", "line 4: num_prefill_tokens is 'many'"),
        (VIDUR + '4,"1,000",3', "line 4: num_prefill_tokens is '1,000'"),
        (VIDUR + "4,-5,3", "line 4: num_prefill_tokens"),
        (VIDUR + "4,99999999999,3", "line 4: num_prefill_tokens"),
        (VIDUR + "nan,5,3", "line 4: arrived_at"),
        (VIDUR + "4,5,6,7", "line 4 has 4 cells"),
        (VIDUR + "4,5", "line 4 has 2 cells"),
        (VIDUR + '4,5,"6', "line 4"),
        (AZURE + "15:46.7,1,1", "line 4: TIMESTAMP"),
        (MOONCAKE + '{"timestamp": 3', "line 3 is not valid JSON"),
        (MOONCAKE + '{"timestamp": 3, "input_length": 1.5}', "line 3: input_length"),
        ('{"type": "header", "version": 4}', "line 1: version"),
        ('{"type": "header", "version": 1}\n{"type": "reqest"}', "line 2: type"),
        ('[{"conversations": []}, {"conv', "entry 2 is not valid JSON"),
        ('[{"conversations": 3}]', "entry 1: conversations"),
    ],
)
def test_a_wrong_file_gets_its_line_and_the_cause(tmp_path, text, named):
    with pytest.raises(OptionError, match=named):
        read(tmp_path, text)


def test_another_encoding_is_named(tmp_path):
    with pytest.raises(OptionError, match="save it as UTF-8"):
        read(tmp_path, VIDUR, "utf-16")


@pytest.mark.parametrize("burstiness", [0, 1, 3])
def test_generated_gaps_have_the_rate_and_spread_asked_for(burstiness):
    workload = make_workload(WorkloadOptions(rate=4, requests=20_000, burstiness=burstiness))
    gaps = [b.at - a.at for a, b in pairwise(workload.requests)]
    assert statistics.fmean(gaps) == pytest.approx(0.25)
    assert statistics.pstdev(gaps) == pytest.approx(0.25 * burstiness, rel=0.1, abs=1e-6)


def test_mixes_prefixes_tenants_and_cancels_are_seeded():
    fields = {"prompt_tokens": "10:3,20-21:1", "shared_prefix": 100, "prefix_groups": 2}
    fields |= {"tenants": 3, "cancel_fraction": 0.2, "requests": 4000}
    requests = make_workload(WorkloadOptions(**fields)).requests
    assert requests == make_workload(WorkloadOptions(**fields)).requests
    assert requests != make_workload(WorkloadOptions(**fields, seed=1)).requests
    assert {request.prompt for request in requests} == {110, 120, 121}
    assert statistics.fmean(r.prompt == 110 for r in requests) == pytest.approx(0.75, abs=0.03)
    assert statistics.fmean(bool(r.leaves_after) for r in requests) == pytest.approx(0.2, abs=0.03)
    assert (len({r.shared for r in requests}), len({r.user for r in requests})) == (2, 3)


def test_an_excerpt_covers_a_long_trace_and_repeats_a_short_one_with_new_text(tmp_path):
    rows = "".join(f"{at},{1 + at},1\n" for at in range(10, 4000))
    read(tmp_path, VIDUR + rows)
    long = make_workload(WorkloadOptions(workload=tmp_path / "trace")).excerpt(400, seed=0)
    assert {request.prompt // 1000 for request in long.requests} >= {0, 1, 2, 3}
    assert long.rate == pytest.approx(1, rel=0.02)

    read(tmp_path, MOONCAKE)
    short = make_workload(WorkloadOptions(workload=tmp_path / "trace")).excerpt(4, seed=0)
    first, second, again, second_again = short.requests
    assert (second.shared, second_again.shared) == (((first.name, 30),), ((again.name, 30),))
    assert again.name != first.name


def test_a_rate_rescales_a_traces_own_pattern(tmp_path):
    read(tmp_path, VIDUR + "8,1,1")
    workload = make_workload(WorkloadOptions(workload=tmp_path / "trace", rate=1))
    assert [request.at for request in workload.requests] == pytest.approx([0, 0.5, 2])
