"""The lab's figures against the commands' and against known values, and its refusals."""

import json
import random
from itertools import pairwise

import pytest

from headway.web.lab.catalogue import VIEWS, answer
from headway.web.lab.controls import Choice, Paste, Slider
from headway.web.lab.measured import shipped
from headway.web.lab.models import SHAPES
from tests.planning.test_bench import SMALL, url
from tests.planning.test_plan import LOAD, PLAN, PROFILE
from tests.support.commands import as_json, printed


def headlines(view, **values):
    return {each["label"]: each["value"] for each in answer(view, values)["headlines"]}


def traces(plot):
    return {trace.get("name"): trace for trace in plot["figure"]["data"]}


@pytest.mark.slow
@pytest.mark.parametrize("name", VIEWS)
def test_any_mix_of_extremes_gets_charts_or_a_message_beside_a_field(name, short_trials):
    rng, controls = random.Random(name), VIEWS[name].controls
    extremes = {
        field: list(c.options) if isinstance(c, Choice) else [c.least, c.default, c.most]
        for field, c in controls.items()
        if not isinstance(c, Paste)
    }
    assert answer(name, {})["plots"]
    for _ in range(25):
        values = {field: rng.choice(options) for field, options in extremes.items()}
        result = json.loads(json.dumps(answer(name, values), allow_nan=False))
        if "field" in result:
            assert result["field"] in controls and result["problem"], values
        else:
            assert all(plot["tags"] and plot["reading"] for plot in result["plots"])


@pytest.mark.parametrize("text", ["", "-1", "1e999", "9" * 5000, "2.5", "nan", "16385", "<b>"])
def test_a_number_out_of_range_is_named(text):
    expected = {"field": "users", "problem": "Give a whole number from 1 to 16,384."}
    assert answer("sizing", {"users": text}) == expected


def test_every_stop_of_a_slider_is_accepted():
    for view in VIEWS.values():
        for slider in filter(lambda each: isinstance(each, Slider), view.controls.values()):
            assert [slider.read(f"{stop:,}") for stop in slider.stops] == slider.stops
            assert slider.default in slider.stops


@pytest.mark.parametrize(
    ("view", "field", "text", "named"),
    [
        ("sizing", "config", "{", "not valid JSON"),
        ("sizing", "config", "[" * 100_000, "not valid JSON"),
        ("sizing", "config", " " * 200_001, "at most 200000"),
        ("sizing", "config", "{}", "num_hidden_layers"),
        ("speed", "config", '{"layer_types": []}', "from 1 to 1024 layers"),
        ("graphs", "config", '{"num_hidden_layers": 2, "rwkv": 1}', "`headway size`"),
        ("load", "profile", "{}", "not a profile"),
        ("load", "bench", '{"basis": "simulated"}', "not a measurement"),
        ("load", "bench", '{"basis": "measured", "sweep": [{"sent": NaN}]}', "sent"),
    ],
    ids=range(9),
)
def test_wrong_pasted_text_is_explained(view, field, text, named):
    result = answer(view, {field: text})
    assert result["field"] == field
    assert named in result["problem"]


@pytest.mark.parametrize("model", SHAPES)
def test_sizing_agrees_with_the_command_listed_or_pasted(tmp_path, model):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES[model]))
    flags = ["--hardware", "h200", "--context", 5000, "--replicas", 2, "--quantization", "int8"]
    sized = as_json("size", tmp_path / "config.json", *flags)
    billions = float(model.split()[-1].split("-")[0].replace("360M", "0.36").removesuffix("B"))
    assert sized["parameters"] / 1e9 == pytest.approx(billions, rel=0.25)
    saved_on_windows = "\ufeff" + json.dumps(SHAPES[model], indent=1).replace("\n", "\r\n")
    for chosen in ({"model": model}, {"config": saved_on_windows}):
        shown = headlines(
            "sizing", **chosen, device="h200", context=5000, replicas=2, weights="int8"
        )
        assert shown["Users that fit"] == f"{sized['max_users']:,}"


def test_one_user_of_an_8b_model_is_limited_by_reading_15_gb():
    shown = headlines("speed", model="Llama 3.1 8B", device="rtx-4090", context=128)
    assert float(shown["One user alone"]) == pytest.approx(1008 / 15.03, rel=0.01)


def test_no_slot_is_drawn_twice_and_static_batches_leave_more_of_them_idle():
    idle = []
    for plot in answer("batching", {"slots": 3})["plots"][:2]:
        drawn, until = traces(plot), plot["figure"]["layout"]["xaxis"]["range"][1]
        busy = sum(drawn["prefill"]["x"]) + sum(drawn["decode"]["x"])
        end = max(map(sum, zip(drawn["decode"]["base"], drawn["decode"]["x"], strict=True)))
        assert busy + sum(drawn["idle"]["x"]) == pytest.approx(3 * end)
        assert end <= until + 1e-9
        assert min(drawn["idle"]["x"]) >= 0
        idle.append(sum(drawn["idle"]["x"]))
    assert idle[0] > 2 * idle[1]


def test_the_pool_is_drawn_whole_and_only_contiguous_reserves():
    values = {"pool": 2048, "context": 512, "block": 16}
    contiguous, paged = (
        [cell for row in plot["figure"]["data"][0]["z"] for cell in row]
        for plot in answer("paging", values)["plots"][:2]
    )
    assert len(contiguous) == len(paged) == 2048 // 4
    assert (set(contiguous), 2 in paged) == ({0, 1, 2}, False)
    assert headlines("paging", **values)["Running at once, contiguous"] == "4"


def test_chunking_holds_the_budget_that_one_step_breaks():
    gaps = traces(answer("chunking", {"budget": 80})["plots"][1])
    assert max(gaps["chunked"]["y"]) <= 80 < 1000 < max(gaps["in one step"]["y"])


def test_graphs_gain_only_while_launching_takes_longer_than_the_work():
    small, large = (
        traces(answer("graphs", {"model": model})["plots"][1])["with graphs ÷ without"]["y"]
        for model in ("Llama 3.2 1B", "Llama 3.3 70B")
    )
    assert small[0] > 2
    assert small[-1] == 1 == max(large)


@pytest.mark.slow
def test_load_gives_the_plans_batch_and_shows_a_bench_result(server):
    prompt, reply = LOAD[1::2]
    lengths = {"prompt_from": prompt, "prompt_to": prompt, "reply_from": reply, "reply_to": reply}
    values = {"profile": PROFILE.read_text(), "gap": 40, **lengths}
    planned = as_json(*PLAN, "--ttft-budget-ms", 2000)["batch_size"]
    assert headlines("load", **values)["Requests at once"] == str(planned)
    assert answer("load", values)["plots"][0]["tags"] == ["simulated"]

    bench = printed("bench", url(server), *SMALL, "--rate", 200, "--json")
    throughput = answer("load", values | {"bench": bench})["plots"][0]
    assert throughput["tags"] == ["simulated", "measured"]
    assert traces(throughput)["measured"]["y"] == [json.loads(bench)["output_tok_s"]]
    assert traces(throughput)["measured"]["x"] == [pytest.approx(200)]

    over_another_model = answer("load", {"bench": bench})["plots"][0]
    assert over_another_model["tags"] == list(traces(over_another_model)) == ["measured"]


def test_an_overloaded_run_from_an_earlier_release_is_drawn_at_the_rate_offered():
    overloaded = ["--profile", PROFILE, *LOAD, "--rate", 40, "--requests", 200]
    result = as_json("simulate", *overloaded) | {"basis": "measured"}
    assert result["completed_per_s"] < 15
    (dots,) = traces(answer("load", {"bench": json.dumps(result)})["plots"][0]).values()
    assert dots["x"] == [pytest.approx(40, rel=0.03)]


@pytest.mark.slow
def test_capacity_is_the_plans_and_does_not_fall_as_the_budget_loosens(tmp_path):
    (tmp_path / "profile").write_text(json.dumps(shipped("profile")))
    load = ["--prompt-tokens", "16-96", "--reply-tokens", "8-48", "--ttft-budget-ms", 2000]
    plan = as_json("plan", "any", "--profile", tmp_path / "profile", *load, "--itl-budget-ms", 224)
    shown = [float(headlines("load", gap=gap)["Capacity"]) for gap in (192, 208, 224, 256)]
    assert shown[2] == pytest.approx(plan["rate_req_s"], rel=0.1)
    assert all(looser > 0.93 * tighter for tighter, looser in pairwise(shown))
