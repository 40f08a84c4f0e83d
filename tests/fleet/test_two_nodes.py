"""Three models on two real Ray nodes."""

import os
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect

from tests.support.browser import MARKUP, watched_page
from tests.support.checkpoints import SMOL, write_checkpoint
from tests.support.encoders import random_texts, write_encoder
from tests.support.engines import random_prompt
from tests.support.fleets import FleetClient, eventually, fleet_process, second_node
from tests.support.servers import Answer

pytestmark = [pytest.mark.slow, pytest.mark.fleet]

FLEET = f"""
models:
  - model: {SMOL}
    name: smol
    replicas: 2
    resources: {{cores: 0.9}}
    options: {{quantization: int8, max-num-seqs: 6, max-queue: 2, kv-cache-size: 512MiB}}
  - model: random
    name: '{MARKUP}'
    replicas: {{min: 1, max: 2, target: 6, up_after: 1, down_after: 2}}
    resources: {{cores: 0.1, custom: {{second: 0.5}}}}
  - model: embedder
    resources: {{cores: 0.1}}
"""
RANDOM = MARKUP
LONG = {"model": "smol", "max_tokens": 4000, "stream": True}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    write_checkpoint(folder / "random", max_position_embeddings=2**16)
    write_encoder(folder / "embedder")
    (folder / "fleet.yaml").write_text(FLEET)
    with (
        fleet_process(folder / "fleet.yaml", "--nodes", 2) as head,
        second_node(folder, head.says(r"Ray is at (\S+)\n")) as node,
    ):
        client = FleetClient(head)
        client.node = node
        yield client


@pytest.fixture
def fleet(cluster):
    eventually(lambda: cluster.running("smol") == [0, 0] and cluster.running(RANDOM) == [0])
    return cluster


def test_the_models_answer_on_every_route_as_a_lone_server_does(fleet, serve):
    assert [model.id for model in fleet.openai.models.list()] == ["smol", RANDOM, "embedder"]
    assert len({row["node"] for row in fleet.replicas("smol")}) == 2
    question = [{"role": "user", "content": "What is the capital of France?"}]
    ask = {"model": "smol", "messages": question, "max_tokens": 20}
    reply = fleet.openai.chat.completions.create(**ask, temperature=0).choices[0].message.content
    assert "Paris" in reply
    message = fleet.anthropic().messages.create(**ask, extra_body={"temperature": 0})
    response = fleet.openai.responses.create(model="smol", input=question, temperature=0)
    assert message.content[0].text == response.output_text == reply
    assert fleet.openai.completions.create(model=RANDOM, prompt="a").usage.prompt_tokens == 2

    alone = serve(SMOL, name="smol", quantization="int8")
    for fields in (
        {"n": 3, "stop": ["e", "a"]},
        {"prompt": ["one two", "three"], "echo": True, "logprobs": 2},
        {"structured_outputs": {"regex": "[0-9]{5}"}},
    ):
        ours, theirs = (each.complete(model="smol", **fields).json for each in (fleet, alone))
        for answer in (ours, theirs):
            del answer["usage"]["completion_tokens_details"]  # Timing decides what is guessed.
        assert (ours["choices"], ours["usage"]) == (theirs["choices"], theirs["usage"])
    assert "model is needed" in fleet.complete().error["message"]
    assert fleet.complete(model="smol", n=9).error["param"] == "n"
    assert fleet.complete(**LONG | {"stream": False}, timeout=0.2).status == 504


def test_an_embedder_gives_what_it_gives_in_one_process(fleet, application):
    texts = random_texts(50)
    assert fleet.embed(texts).json["data"] == application.embed(texts).json["data"]
    assert fleet.embed("keys " * 999).error["code"] == "context_length_exceeded"


def test_every_port_is_on_loopback_and_ray_has_a_private_home(fleet):
    processes = fleet.head.family + fleet.node.family
    ports = [c.laddr for p in processes for c in p.net_connections() if c.status == "LISTEN"]
    assert len(ports) > 10
    assert all(ip_address(port.ip.removeprefix("::ffff:")).is_loopback for port in ports), ports
    (settings,) = [each.environ() for each in processes if each.name() == "gcs_server"]
    assert (Path(settings["HOME"]) / "ray_bootstrap_config.yaml").exists()
    assert (settings["HOME"] != str(Path.home()), settings["RAY_USAGE_STATS_ENABLED"]) == (
        True,
        "0",
    )


def test_replicas_have_the_priority_of_a_lone_server(fleet):
    assert {psutil.Process(row["pid"]).nice() for row in fleet.replicas("smol")} == {os.nice(0)}


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_frees_the_slot(fleet, stream):
    def aborted():
        return fleet.metric("vllm:request_success_total", finished_reason="abort")

    before, connection = aborted(), fleet.start(**LONG | {"stream": stream})
    eventually(lambda: fleet.running("smol") == [0, 1])
    connection.close()
    eventually(lambda: fleet.running("smol") == [0, 0])
    assert aborted() == before + 1


def test_conversations_spread_out_and_each_stays_with_its_prefix(fleet):
    prompts = [random_prompt(200, seed) for seed in range(4)]
    before = fleet.by_replica("vllm:prompt_tokens_total", "smol")
    first_turns = [fleet.start(model="smol", prompt=prompt, max_tokens=30) for prompt in prompts]
    assert [Answer(each).status for each in first_turns] == [200] * 4
    after = fleet.by_replica("vllm:prompt_tokens_total", "smol")
    assert all(after[replica] > before[replica] for replica in after)
    for prompt in [prompts[0], *reversed(prompts)]:
        usage = fleet.complete(model="smol", prompt=[*prompt, 5, 6], max_tokens=1).json["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] >= 192


def test_a_refusal_is_tried_elsewhere_and_only_the_engines_limit_the_batch(fleet):
    # So long that its hit outweighs a full replica, even one that was timed in a busy moment.
    prompt = random_prompt(3600)
    fleet.complete(model="smol", prompt=prompt, max_tokens=1)
    refused = fleet.moves("refused")
    held = [fleet.start(**LONG, prompt=prompt) for _ in range(16)]
    eventually(lambda: fleet.running("smol") == [6, 6])
    eventually(lambda: fleet.metric("vllm:num_requests_waiting") == 4)
    assert fleet.moves("refused") > refused
    last = fleet.complete(**LONG)
    assert (last.status, last.error["code"], "retry-after" in last.headers) == (429, "queue", True)
    for connection in held:
        connection.close()


def test_killing_a_replica_under_load_changes_no_reply(fleet):
    extras = [
        {},
        {"stream": False},
        {"logprobs": 1},
        {"structured_outputs": {"regex": "[a-z ]{999}"}},
    ]
    bodies = [
        {"prompt": f"Story {seed}:", "seed": seed, "max_tokens": 150, **extras[seed % 4]}
        for seed in range(14)
    ]

    def reply(body):
        answer = fleet.complete(**LONG | {"presence_penalty": 0.5} | body)
        assert answer.status == 200, answer.text
        events = answer.events if body.get("stream", True) else [answer.json]
        return [event["choices"] for event in events]

    def tokens():
        return fleet.by_replica("vllm:generation_tokens_total", "smol")

    with ThreadPoolExecutor(len(bodies)) as pool:
        undisturbed = list(pool.map(reply, bodies))
        victim = fleet.replicas("smol")[0]
        before = tokens()[victim["replica"]]
        disturbed = pool.map(reply, bodies)
        eventually(lambda: tokens()[victim["replica"]] > before + 60)
        os.kill(victim["pid"], signal.SIGKILL)
        assert list(disturbed) == undisturbed
    assert fleet.moves("died") >= 6
    eventually(lambda: len(tokens()) == 2)
    assert victim["replica"] not in tokens()


def test_load_adds_a_replica_and_scaling_down_drains_it(fleet):
    def endless(seed):
        return fleet.start(**LONG | {"model": RANDOM, "max_tokens": 65000, "seed": seed})

    died, crowd = fleet.moves("died"), [endless(seed) for seed in range(9)]
    eventually(lambda: fleet.running(RANDOM) == [0, 9])
    crowd.append(endless(9))
    eventually(lambda: fleet.running(RANDOM) == [1, 9])
    pids = {row["pid"] for row in fleet.replicas(RANDOM)}
    for connection in crowd[1:9]:
        connection.close()
    eventually(lambda: fleet.running(RANDOM) == [1])
    (leaving,) = pids - {row["pid"] for row in fleet.replicas(RANDOM)}
    time.sleep(4)
    assert (psutil.pid_exists(leaving), fleet.moves("died")) == (True, died)
    assert fleet.complete(model=RANDOM).status == 200
    for connection in crowd:
        connection.close()
    eventually(lambda: not psutil.pid_exists(leaving))


def test_the_dashboard_lists_replicas_and_chats_with_the_chosen_one(fleet):
    origin = f"http://127.0.0.1:{fleet.port}/"
    with watched_page(origin) as page:
        page.goto(origin)
        expect(page.locator("#fleet .name")).to_have_text(
            ["smol", "smol", RANDOM, "embedder"], timeout=30_000
        )
        page.fill("#message", "Say hello.")
        page.click("#send")
        expect(page.locator(".turn.assistant")).not_to_be_empty(timeout=30_000)
        page.locator("#fleet a").nth(2).click()
        expect(page.locator("#model")).to_have_text(RANDOM, timeout=30_000)
        assert page.locator("img").count() == 0


def test_sigterm_finishes_what_was_admitted_and_leaves_no_process(fleet):
    processes, connection = fleet.head.family, fleet.start(model="smol", max_tokens=300)
    eventually(lambda: fleet.running("smol") == [0, 1])
    fleet.head.process.terminate()
    assert Answer(connection).json["usage"]["completion_tokens"] == 300
    assert fleet.head.process.wait(120) == 0
    sessions = Path(tempfile.gettempdir(), "ray").glob(f"session_*_{fleet.head.process.pid}")
    assert len(list(sessions)) == 1
    assert "Traceback" not in fleet.head.log.read_text()
    eventually(
        lambda: not any(each.is_running() and each.status() != "zombie" for each in processes)
    )
