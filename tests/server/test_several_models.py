"""Several models in one process, on one budget of memory."""

import json
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from headway.core.errors import OptionError
from headway.loader import together
from headway.scheduler.residency import least_memory
from tests.support.checkpoints import FAMILIES, SMOL, write_checkpoint
from tests.support.commands import as_json, refusal
from tests.support.encoders import E5, MULTILINGUAL, SENTENCES, random_texts
from tests.support.servers import Answer, process_server, shared_server, wait_until

TEXTS = random_texts(20, 60)
LIMITS = {"max_model_len": 512, "max_num_batched_tokens": 256}


@pytest.fixture(scope="module")
def folders(tiny, embedder, tmp_path_factory):
    hybrid = write_checkpoint(tmp_path_factory.mktemp("hybrid"), **FAMILIES["qwen3.5"])
    return {"dense": tiny, "hybrid": hybrid, "embedder": embedder}


@pytest.fixture
def with_room_for(folders, monkeypatch):
    """This process's own memory wanders by more than these models take, so it is left out."""

    @contextmanager
    def start(count, folders=folders):
        with shared_server(folders, **LIMITS) as roomy:
            needs = [roomy.models.resident(name).needs for name in folders]
        needs.sort(key=lambda each: -least_memory([each]))
        budget, share = least_memory(needs[:count]), together._share_cpu
        monkeypatch.setattr(together, "_share_cpu", lambda a, _, *rest: share(a, budget, *rest))
        with shared_server(folders, **LIMITS) as server:
            yield server

    return start


def loaded(server):
    return {each["name"] for each in server.ask("/api/ps").json["models"]}


def result_of(server, name, seed):
    if name == "embedder":
        return server.embed(TEXTS[seed:], model=name).json["data"]
    prompt = "the keys and the values " * (1 + seed)
    return server.complete(model=name, prompt=prompt, seed=seed, logprobs=0).json["choices"]


@pytest.mark.parametrize("room", [1, 2, 3])
def test_mixed_requests_get_what_each_model_gives_alone(with_room_for, folders, room):
    rng, expected = random.Random(room), {}
    for name, folder in folders.items():
        with shared_server({name: folder}) as alone:
            expected |= {(name, seed): result_of(alone, name, seed) for seed in range(8)}
    asked = rng.choices(list(expected), k=60)
    with with_room_for(room) as server, ThreadPoolExecutor(6) as pool:
        residents, taken = server.models.residents, []

        def ask(key):
            taken.append(residents.taken)
            return result_of(server, *key)

        assert list(pool.map(ask, asked)) == [expected[key] for key in asked]
        assert max(taken) <= residents.budget
        assert (server.metric("headway:model_loads_total") > 3) == (room < 3)
        assert server.metric("headway:model_loaded") == len(loaded(server)) <= room


def test_the_least_recently_used_leaves_first(with_room_for, tiny):
    with with_room_for(2, dict.fromkeys("abc", tiny)) as server:
        assert loaded(server) == {"a", "b"}
        for name, staying in zip("acbca", ("ab", "ac", "bc", "bc", "ac"), strict=True):
            assert server.complete(model=name).status == 200
            assert loaded(server) == set(staying)


def test_a_model_never_leaves_under_a_request_nor_keeps_another_out(with_room_for, tiny):
    with with_room_for(1, dict.fromkeys("ab", tiny)) as server:
        a, b = (server.models.by_name[name].engine for name in "ab")
        may_run, run = threading.Event(), a.executor.run
        a.executor.run = lambda step: may_run.wait() and run(step)
        first = server.start(model="a", max_tokens=300)
        wait_until(lambda: a.current_step)
        second = server.start(model="b", max_tokens=300)
        (waiting,) = wait_until(lambda: list(b.scheduler.waiting))
        (live,) = a.scheduler.running
        may_run.set()
        wait_until(lambda: server.models.resident("a").is_leaving or live.finish)
        third = server.start(model="a", max_tokens=300)
        answers = [Answer(each).json["choices"] for each in (first, second, third)]
        assert answers == answers[:1] * 3
        assert live.finished_at <= waiting.started_at
        assert loaded(server) == {"a"}


def test_a_load_that_fails_refuses_its_requests_and_the_rest_go_on(with_room_for, tiny):
    with with_room_for(1, dict.fromkeys("ab", tiny)) as server:
        resident = server.models.resident("b")
        load, resident.load = resident.load, lambda: bytearray(2**60)
        assert "b could not be loaded" in server.complete(model="b").error["message"]
        resident.load = load
        assert [server.complete(model=name).status for name in "ab"] == [200, 200]


def test_metrics_and_the_dashboard_cover_each_model(application):
    before = application.metric("vllm:prompt_tokens_total", model_name="embedder")
    assert application.embed(["the keys", "of"]).status == 200
    assert application.metric("vllm:prompt_tokens_total", model_name="embedder") == before + 7
    assert application.metric("headway:memory_taken_bytes") > 0
    state = application.ask("/dashboard/state?replica=2").json
    assert [row["model"] for row in state["models"]] == ["chat", "embedder", "reranker"]
    assert (state["model"], state["chat_model"]) == ("embedder", "chat")


def test_a_budget_that_cannot_hold_one_model_is_refused(folders):
    with pytest.raises(OptionError, match=r"dense needs .* --max-memory"):
        shared_server(folders, max_memory=2**20).__enter__()
    assert "given twice" in refusal("serve", folders["dense"], folders["dense"], "--port", 0)


def test_a_fleet_file_gives_each_model_its_name_and_options(tiny, embedder, tmp_path):
    shutil.copytree(embedder, tmp_path / "beside")
    models = [
        {"model": str(tiny), "name": "chat", "replicas": 2, "options": {"max-model-len": 99}},
        {"model": "beside", "name": "search", "options": {"quantization": "int8"}},
    ]
    (file := tmp_path / "models.yaml").write_text(json.dumps({"models": models}))
    with process_server(f"--config={file}", tmp_path / "log") as server:
        assert server.ask("/v1/models/chat").json["max_model_len"] == 99
        cards = server.ask("/api/tags").json["models"]
        assert ["INT8" in card["details"]["quantization_level"] for card in cards] == [False, True]
        assert server.chat().status == server.embed("keys").status == 200
    sized = as_json("size", "--config", file, "--memory", "2GiB")["models"]
    assert [(m["name"], m["max_model_len"]) for m in sized] == [("chat", 99), ("search", 200)]


@pytest.mark.slow
def test_with_room_for_two_of_three_real_models_memory_stays_within_the_budget(tmp_path):
    budget, rng = 1400 * 2**20, random.Random(0)
    flags = (E5, MULTILINGUAL, "--max-memory", budget, "--max-model-len", 1024)
    with process_server(SMOL, tmp_path / "log", *flags) as server, ThreadPoolExecutor(8) as pool:
        assert len(loaded(server)) == 2

        def ask(name):
            if name == SMOL:
                return server.chat(model=name).status
            return server.embed(SENTENCES, model=name).status

        assert list(pool.map(ask, rng.choices([SMOL, E5, MULTILINGUAL], k=200))) == [200] * 200
        assert server.metric("headway:model_loads_total") > 10
        lines = Path(f"/proc/{server.process.pid}/status").read_text().splitlines()
        (peak,) = (1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM:"))
        print(
            "PEAK",
            peak >> 20,
            server.metric("headway:model_loads_total"),
            (tmp_path / "log").read_text()[:1500],
        )
        assert peak <= budget
