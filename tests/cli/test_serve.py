"""`headway serve` as a process."""

import json
import os
import signal
import sys

import psutil
import pytest

from tests.support.checkpoints import SMOL
from tests.support.commands import refusal
from tests.support.engines import random_prompt
from tests.support.servers import Answer, process_server, run_headway, wait_until


def test_sigterm_finishes_running_and_queued_requests_then_exits_cleanly(tmp_path):
    with process_server(SMOL, tmp_path / "log", "--max-num-seqs", 1) as server:
        sent = [server.start(max_tokens=100, stream=stream) for stream in (True, False)]
        wait_until(lambda: server.metric("vllm:num_requests_waiting"))
        server.process.send_signal(signal.SIGTERM)
        assert len(Answer(sent[0]).events) == 100
        assert Answer(sent[1]).json["usage"]["completion_tokens"] == 100
        assert server.process.wait(30) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_the_weights_and_used_pages_and_there_is_no_torch(tmp_path):
    with process_server(SMOL, tmp_path / "log", "--quantization", "int8") as server:
        server.complete(prompt=[random_prompt(200, seed) for seed in range(16)], logprobs=1)
        counted = sum(
            server.metric(f"headway:{name}_bytes") for name in ("weight", "kv_cache_resident")
        )
        process = psutil.Process(server.process.pid)
        assert process.memory_info().rss < counted + 350e6
        assert not any("torch" in mapped.path for mapped in process.memory_maps())
    assert "Memory fits" in (tmp_path / "log").read_text()


def test_a_server_with_a_key_several_names_json_logs_and_too_many_threads(tiny, tmp_path):
    environment = os.environ | {"HEADWAY_API_KEY": "SECRET", "HEADWAY_LOG_FORMAT": "json"}
    flags = ["--served-model-name", "mine", "--served-model-name", "gpt-5"]
    flags += ["--no-enable-prefix-caching", "--enforce-eager", "--threads", os.cpu_count() + 1]
    with process_server(tiny, tmp_path / "log", *flags, env=environment) as server:
        assert server.complete().status == 401
        for name in ("mine", "gpt-5"):
            assert server.complete("SECRET", model=name).json["model"] == "mine"
        assert server.complete("SECRET", model="other").status == 404
        listed = server.ask("/v1/models", key="SECRET").json["data"]
        assert [each["id"] for each in listed] == ["mine", "gpt-5"]
    lines = list(map(json.loads, (tmp_path / "log").read_text().splitlines()))
    assert [line["status"] for line in lines if "status" in line][:4] == [401, 200, 200, 404]
    (warning,) = (line for line in lines if line["level"] == "warning")
    assert "--threads" in warning["message"]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--kv-cache-size", "lots"], "'lots' is not a size"),
        (["--max-model-len", "9999"], "the model's context is 1024"),
        (["--max-num-seqs", "0"], "--max-num-seqs must be"),
        (["--block-size", "10"], "multiple of 16"),
        (["--api-keys", "absent.yaml"], "absent.yaml"),
        (["--trace", "/absent/trace"], "/absent/trace"),
    ],
)
def test_bad_input_is_refused_with_its_cause(tiny, flags, named):
    assert named in refusal("serve", tiny, "--port", 0, *flags)


def test_a_refusal_of_the_parsers_or_our_own_exits_2_without_a_traceback(tiny, server):
    for flags, named in (
        (["--port", 0, "--quantization", "int3"], "int3"),
        (["--port", server.port], f"cannot listen on 127.0.0.1:{server.port}"),
    ):
        result = run_headway("serve", tiny, *flags)
        assert result.returncode == 2
        assert named in result.stderr
        assert "Traceback" not in result.stderr
