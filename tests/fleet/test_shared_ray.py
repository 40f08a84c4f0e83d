"""A Ray that was already running: joined with --address, and deployed to with `serve deploy`."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest
import yaml

from headway.fleet.cluster import quiet_environment
from tests.support.checkpoints import SMOL
from tests.support.fleets import BIN, ENVIRONMENT, FleetClient, eventually, fleet_process, running
from tests.support.servers import Answer, Client, run_headway

pytestmark = [pytest.mark.slow, pytest.mark.fleet]

HOLD_RAY = """
import sys, time
from headway.fleet.cluster import connect
with connect(None, None, include_dashboard=True, dashboard_port=int(sys.argv[1])) as address:
    print("Ray is at", address, flush=True)
    time.sleep(3600)
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    port = free_port()
    with running(
        tmp_path_factory.mktemp("ray") / "log", sys.executable, "-c", HOLD_RAY, port
    ) as head:
        head.address, head.dashboard = head.says(r"Ray is at (\S+)\n"), f"http://127.0.0.1:{port}"
        yield head


def write_fleet(folder, model, **settings):
    (folder / "fleet.yaml").write_text(yaml.dump({"models": [{"model": str(model)}], **settings}))
    return folder / "fleet.yaml"


def test_a_dry_run_prints_one_object(ray, tmp_path):
    flags = ["--address", ray.address, "--dry-run", "--json"]
    result = run_headway("fleet", write_fleet(tmp_path, SMOL), *flags, env=ENVIRONMENT)
    (model,) = json.loads(result.stdout)["models"]
    assert (len(model["nodes"]), model["at_once"]["1024"]) == (1, 2**30 // (1024 * 23040))


def test_a_replica_that_cannot_load_says_why(ray, tiny_copy, tmp_path):
    (tiny_copy / "tokenizer.json").write_text("{")
    flags = ["--address", ray.address, "--port", 0]
    result = run_headway("fleet", write_fleet(tmp_path, tiny_copy), *flags, env=ENVIRONMENT)
    assert result.returncode == 2
    assert "did not start: " in result.stderr
    assert "tokenizer.json is damaged" in result.stderr.partition("did not start: ")[2]


def test_a_stream_with_nowhere_to_go_ends_with_an_error(ray, tmp_path):
    with fleet_process(
        write_fleet(tmp_path, SMOL, restart_wait=0), "--address", ray.address
    ) as head:
        fleet = FleetClient(head)
        connection = fleet.start(max_tokens=4000, stream=True)
        eventually(lambda: fleet.metric("vllm:generation_tokens_total") > 5)
        os.kill(fleet.replicas(SMOL)[0]["pid"], signal.SIGKILL)
        *tokens, last = Answer(connection).events
        assert tokens
        assert "No replica could take this request" in last["error"]["message"]
        assert fleet.ask("/health").status == 503
        eventually(lambda: fleet.ask("/health").status == 200)
        assert fleet.complete().status == 200
        head.process.terminate()
        assert head.process.wait(120) == 0
    assert not any("ServeReplica" in " ".join(each.cmdline()) for each in ray.family)


def test_serve_deploy_runs_the_same_application(ray, tiny, tmp_path):
    (tmp_path / "keys.yaml").write_text("keys: [{name: a, key: KEY}]")
    arguments = {"file": str(write_fleet(tmp_path, tiny)), "api_keys": str(tmp_path / "keys.yaml")}
    application = {"import_path": "headway.fleet.application:build", "args": arguments}
    client = Client(free_port())
    config = {
        "http_options": {"host": "127.0.0.1", "port": client.port},
        "applications": [application],
    }
    (tmp_path / "serve.yaml").write_text(yaml.dump(config))
    command = [BIN / "serve", "deploy", tmp_path / "serve.yaml", "-a", ray.dashboard]
    subprocess.run(command, check=True, env=ENVIRONMENT | quiet_environment(tmp_path, True))

    def healthy():
        with socket.socket() as probe:
            return (
                not probe.connect_ex(("127.0.0.1", client.port))
                and client.ask("/health").status == 200
            )

    eventually(healthy)
    assert client.complete().status == 401
    whole, events = client.complete("KEY").json, client.complete("KEY", stream=True).events
    assert "".join(event["choices"][0]["text"] for event in events) == whole["choices"][0]["text"]
    assert client.metric("vllm:generation_tokens_total", "KEY") == 32
    assert [client.ask(path).status for path in ("/", "/static/base.css")] == [200, 200]
