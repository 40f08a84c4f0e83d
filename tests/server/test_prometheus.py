"""What `deploy/` holds, in a real Prometheus that scrapes a server under load."""

import json
import math
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from tests.support.servers import Client, process_server, wait_until

pytestmark = pytest.mark.slow

DEPLOY = Path(__file__).parents[2] / "deploy"
MODEL, WINDOW = '{model_name="$model_name"}', "[$__rate_interval]"


def vllm_queries():
    """The quantities that the Grafana dashboard in vLLM's examples draws."""

    def rate(name):
        return f"rate(vllm:{name}{MODEL}{WINDOW})"

    times = "e2e_request_latency inter_token_latency request_time_per_output_token"
    for name in (*times.split(), "time_to_first_token"):
        yield f"{rate(f'{name}_seconds_sum')} / {rate(f'{name}_seconds_count')}"
        for share in (0.5, 0.9, 0.95, 0.99):
            yield f"histogram_quantile({share}, sum by (le) ({rate(f'{name}_seconds_bucket')}))"
    for name in ("prompt", "generation"):
        yield rate(f"{name}_tokens_total")
        yield f"sum by (le) (increase(vllm:request_{name}_tokens_bucket{MODEL}{WINDOW}))"
    for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"):
        yield f"vllm:{name}{MODEL}"
    for name in ("queue", "prefill", "decode"):
        yield rate(f"request_{name}_time_seconds_sum")
    yield rate("request_max_num_generation_tokens_sum")
    yield f"sum by (finished_reason) (increase(vllm:request_success_total{MODEL}{WINDOW}))"


def own_queries():
    panels = json.loads((DEPLOY / "grafana-dashboard.json").read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel["targets"]]


@contextmanager
def prometheus(folder, target):
    """With the shipped files, sped up."""
    config = (DEPLOY / "prometheus.yml").read_text().replace("# authorization", "authorization")
    config = config.replace("15s", "500ms").replace(":8000", f":{target}")
    rules = yaml.safe_load((DEPLOY / "alerts.yml").read_text())
    for rule in rules["groups"][0]["rules"]:
        rule["for"] = "0s"
    (folder / "prometheus.yml").write_text(config)
    (folder / "alerts.yml").write_text(yaml.safe_dump(rules))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        client = Client(probe.getsockname()[1])

    def query(text):
        text = text.replace("$model_name", "tiny").replace("$__rate_interval", "1m")
        with suppress(ConnectionError):
            answer = client.ask(f"/api/v1/query?{urlencode({'query': text})}")
            return answer.json["data"]["result"] if answer.status != 503 else []
        return []

    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    process = subprocess.Popen(
        [*command, f"--web.listen-address=127.0.0.1:{client.port}"], cwd=folder
    )
    try:
        yield query
    finally:
        process.kill()
        process.wait()


def test_promtool_accepts_the_rules_and_each_fires_when_it_should():
    subprocess.run(["promtool", "check", "config", DEPLOY / "prometheus.yml"], check=True)
    cases = Path(__file__).with_name("alert-cases.yml")
    subprocess.run(["promtool", "test", "rules", cases], check=True)


def test_every_query_of_both_dashboards_has_data_and_real_faults_raise_alerts(tiny, tmp_path):
    keys = tmp_path / "keys"
    keys.write_text("keys: [{name: staff, key: A}, {name: monitor, key: M, metrics_only: true}]")
    (tmp_path / "metrics-key").write_text("M\n")
    flags = ["--api-keys", keys, "--served-model-name", "tiny"]
    flags += ["--max-num-seqs", 2, "--max-queue", 0]
    with (
        process_server(tiny, tmp_path / "log", *flags) as server,
        prometheus(tmp_path, server.port) as query,
        ThreadPoolExecutor() as pool,
    ):

        def loaded_for_some_scrapes():
            list(pool.map(lambda _: server.complete("A", max_tokens=200), range(6)))
            return query("count_over_time(up[1m]) > 5")

        def alerts():
            return {each["metric"]["alertname"] for each in query("ALERTS")}

        wait_until(loaded_for_some_scrapes)
        for text in (*vllm_queries(), *own_queries()):
            values = [float(each["value"][1]) for each in query(text)]
            assert values and all(map(math.isfinite, values)), text
        assert "HeadwayRefusingRequests" in alerts()
        assert not alerts() & {"HeadwayDown", "HeadwayEngineFailed", "HeadwayReloadFailed"}
        keys.write_text("")
        wait_until(lambda: "HeadwayReloadFailed" in alerts(), pause=0.2)
        server.process.kill()
        wait_until(lambda: "HeadwayDown" in alerts(), pause=0.2)
