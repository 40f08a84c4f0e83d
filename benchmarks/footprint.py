"""What serving costs beside the model: start-up, memory, Python and idling."""

import argparse
import asyncio
import json
import re
import statistics
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import servers
from benchmarks.report import publish, table
from benchmarks.workloads import make_jobs, score

Rows = Iterator[tuple[str, str]]
INT8 = ("--quantization", "int8")


def complete(server: servers.Server, **body: object) -> tuple[float, dict]:
    headers = {"Content-Type": "application/json"}
    url, started = f"{server.url}/v1/completions", time.perf_counter()
    with urllib.request.urlopen(
        urllib.request.Request(url, json.dumps(body).encode(), headers)
    ) as r:
        return time.perf_counter() - started, json.load(r)


def rate(server: servers.Server, workload: str) -> float:
    async def run() -> float:
        async with servers.over_http(server.url) as generate:
            return (await score(generate, workload, time.time_ns()))[workload]

    return asyncio.run(run())


def peak_resident(server: servers.Server) -> int:
    status = Path(f"/proc/{server.pid}/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])


def start_up(model: str) -> Rows:
    for quantization in ("none", "int8", "int4"):
        launched = time.perf_counter()
        with servers.headway(model, "--quantization", quantization) as server:
            complete(server, prompt="Hello", max_tokens=1)
            seconds, peak = time.perf_counter() - launched, peak_resident(server)
            weights = server.metrics()["headway:weight_bytes"]
        yield (
            f"launch to first reply, `--quantization {quantization}`",
            f"{seconds:.1f} s; peak memory {peak / 1e6:.0f} MB, {peak / weights:.2f} × the weights",
        )


def memory_and_idling(model: str) -> Rows:
    with servers.headway(model, *INT8) as server:
        rate(server, "chat")
        metrics, process = server.metrics(), psutil.Process(server.pid)
        counted = metrics["headway:weight_bytes"] + metrics["headway:kv_cache_resident_bytes"]
        extra = peak_resident(server) - counted
        yield "peak memory beyond weights and used pages, after `chat`", f"{extra / 1e6:.0f} MB"
        time.sleep(2)
        before = sum(process.cpu_times()[:2])
        time.sleep(10)
        yield "CPU time in 10 idle seconds", f"{sum(process.cpu_times()[:2]) - before:.2f} s"


def python_share(model: str) -> Rows:
    """All threads' time outside the native step, which is more than the wall time that it costs."""
    with servers.headway(model, *INT8) as server:
        rate(server, "decode32")
        process, shares = psutil.Process(server.pid), []
        for _ in range(3):
            busy = server.metrics()["headway:executor_busy_seconds_total"]
            loop, started = sum(process.threads()[0][1:]), time.perf_counter()
            rate(server, "decode32")
            wall, loop = time.perf_counter() - started, sum(process.threads()[0][1:]) - loop
            between = wall - server.metrics()["headway:executor_busy_seconds_total"] + busy
            shares.append((between / wall, loop / wall))
    between, loop = map(statistics.median, zip(*shares, strict=True))
    yield "`decode32`: wall time between steps (scheduling)", f"{between:.1%}"
    yield "`decode32`: the HTTP and detokenising thread's CPU time ÷ wall time", f"{loop:.1%}"


def second_turn(model: str) -> Rows:
    first_turn = make_jobs("long", 0)[0].prompt[:2000]
    request = {"seed": 0, "logprobs": 5, "ignore_eos": True}
    with servers.headway(model, *INT8) as server:
        complete(server, prompt=first_turn, max_tokens=1, **request)
        request["prompt"] = first_turn + make_jobs("solo", 0)[0].prompt[:30]
        warm, _ = complete(server, max_tokens=1, **request)
        cold, _ = complete(server, max_tokens=1, cache_salt="cold", **request)
        replies = [complete(server, **request, cache_salt=salt)[1] for salt in ("", "colder")]
    same = "identical" if replies[0]["choices"] == replies[1]["choices"] else "**different**"
    yield (
        "first token of 30 new tokens after 2,000 cached",
        f"{1000 * warm:.0f} ms, against {1000 * cold:.0f} cold ({cold / warm:.0f} ×); "
        f"{same} logprobs",
    )


def precisions(model: str) -> Rows:
    with (
        servers.headway(model, *INT8) as int8,
        servers.headway(model, "--quantization", "int4") as int4,
    ):
        for workload in ("solo", "decode32", "prefill"):
            ratios = [rate(int4, workload) / rate(int8, workload) for _ in range(3)]
            yield f"`{workload}`: int4 ÷ int8", f"{statistics.median(ratios):.2f}"


def main() -> None:
    parts = [start_up, memory_and_idling, python_share, second_turn, precisions]
    named = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=servers.MODEL)
    parser.add_argument("--only", nargs="+", choices=named, default=named)
    parser.add_argument("--page", type=Path)
    args = parser.parse_args()
    rows = [row for name in args.only for row in named[name](args.model)]
    publish(args.page, "footprint", table(["", "measured"], rows))


if __name__ == "__main__":
    main()
