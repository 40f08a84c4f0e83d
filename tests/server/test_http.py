"""Request ids, CORS, usage in streams, and the API's description."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import schemathesis

from headway.server.keys import Keys
from tests.support.commands import refusal

SITE = "https://chat.example.org"


def test_every_response_has_an_id_that_is_the_clients_if_that_is_plain(server):
    answer = server.complete()
    assert answer.json["id"] == f"cmpl-{answer.headers['x-request-id']}"
    assert server.ask("/nowhere", headers={"X-Request-Id": "a-1"}).headers["x-request-id"] == "a-1"
    assert len(server.ask("/health", headers={"X-Request-Id": "a b"}).headers["x-request-id"]) == 32


def test_usage_can_come_with_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    events = server.complete(max_tokens=3, stream=True, stream_options=options).events
    assert [event["usage"]["completion_tokens"] for event in events] == [1, 2, 3, 3]


def test_only_listed_sites_may_call_and_they_can_read_a_refusal(serve, server):
    def preflight(asked, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        headers["Access-Control-Request-Headers"] = "authorization"
        answer = asked.ask("/v1/completions", headers=headers, method="OPTIONS")
        return answer.headers["access-control-allow-origin"]

    shared = serve(keys=Keys("KEY"), origins=[SITE])
    assert preflight(shared, SITE) == SITE
    assert preflight(shared, "https://other.example.org") is preflight(server, SITE) is None
    refused = shared.ask("/v1/models", headers={"Origin": SITE})
    assert (refused.status, refused.headers["access-control-allow-origin"]) == (401, SITE)
    assert "no path" in refusal("serve", "unused", "--allowed-origins", f"{SITE}/")


def test_the_description_is_valid_and_has_every_route_of_the_api(server):
    described = server.ask("/openapi.json").json
    schemathesis.openapi.from_dict(described).validate()
    for path, methods in described["paths"].items():
        answer = server.ask(path.format(model="test"), {} if "post" in methods else None)
        # To Ollama, an empty request is valid.
        is_refused = "post" in methods and path not in ("/api/chat", "/api/generate", "/api/show")
        assert answer.status == (400 if is_refused else 200), path
    assert len(described["paths"]) == 23


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(serve, tmp_path):
    server = serve(max_model_len=256)
    described = server.ask("/openapi.json").json
    # Nearly all of its requests would otherwise stop at a wrong name, or rightly time out.
    for schema in described["components"]["schemas"].values():
        schema["properties"].pop("timeout", None)
        if "model" in schema["properties"]:
            schema["properties"]["model"] = {"const": "test"}
    (tmp_path / "api.json").write_text(json.dumps(described))
    checks = "not_a_server_error,content_type_conformance,response_schema_conformance"
    command = [Path(sys.executable).with_name("schemathesis"), "run", "api.json", "-c", checks]
    command += ["-u", f"http://127.0.0.1:{server.port}", "--seed", "1", "-n", "40"]
    command += ["--phases", "coverage,fuzzing", "--suppress-health-check", "all"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout[-5000:]
    assert server.metric("vllm:request_success_total") > 50
