"""Whether constrained replies fit their schemas and finish, and what they cost a server."""

import argparse
import asyncio
import json
import statistics
import sys
import time
from collections import Counter
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import jsonschema

from benchmarks import servers
from benchmarks.footprint import INT8
from benchmarks.report import publish, table
from benchmarks.schemas import QUESTIONS, Schema

Json = dict[str, Any]

USERS, REPLIES, MOST_TOKENS = 16, 200, 256


def ask(question: str, schema: Schema | None, seed: int, **fields: object) -> Json:
    shape = schema and {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    messages = [{"role": "user", "content": f"{question} Answer in JSON."}]
    return {"messages": messages, "response_format": shape, "seed": seed, **fields}


def send(server: servers.Server, bodies: list[Json]) -> list[Json]:
    async def run() -> list[Json]:
        turns = asyncio.Semaphore(USERS)

        async def one(body: Json) -> Json:
            async with turns, http.post("/v1/chat/completions", json=body) as reply:
                assert reply.status == 200, await reply.text()
                return await reply.json()

        async with servers.session(server.url) as http:
            return await asyncio.gather(*map(one, bodies))

    return asyncio.run(run())


def seconds(server: servers.Server, bodies: list[Json], salt: str) -> float:
    started = time.perf_counter()
    send(server, [body | {"cache_salt": salt} for body in bodies])
    return time.perf_counter() - started


def judge(schema: Schema, reply: Json) -> str:
    (choice,), kind = reply["choices"], jsonschema.Draft202012Validator
    text, verdict = choice["message"]["content"], choice["finish_reason"]
    if verdict == "stop":
        fits = kind(schema, format_checker=kind.FORMAT_CHECKER).is_valid(json.loads(text))
        verdict = "valid" if fits else "invalid"
    if verdict != "valid":
        print(verdict, text[:80], "…", text[-80:], file=sys.stderr)
    return verdict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--page", type=Path)
    args = parser.parse_args()
    cases = list(islice(cycle(QUESTIONS.items()), REPLIES))
    with servers.headway(servers.MODEL, *INT8) as server:
        sampled = {"temperature": 1, "max_tokens": MOST_TOKENS}
        replies = send(server, [ask(*case, seed, **sampled) for seed, case in enumerate(cases)])
        verdicts = Counter(judge(s, reply) for (_, s), reply in zip(cases, replies, strict=True))

        # Seeded replies repeat, so each free request can be held to its constrained twin's length.
        free, mixed = [], []
        for seed, (question, schema) in enumerate(cases[:80]):
            constrained = (seed + seed // len(QUESTIONS)) % 4 == 0
            length = replies[seed]["usage"]["completion_tokens"]
            free.append(
                ask(question, None, seed, temperature=1, max_tokens=length, ignore_eos=True)
            )
            mixed.append(ask(question, schema, seed, **sampled) if constrained else free[-1])
        ratios = [
            seconds(server, free, f"free {n}") / seconds(server, mixed, f"mixed {n}")
            for n in range(args.rounds)
        ]
    spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    finished = verdicts["valid"] + verdicts["invalid"]
    rows = [
        (f"replies that finished within {MOST_TOKENS} tokens", f"{finished} of {REPLIES}"),
        ("of those, replies that fit their schema", verdicts["valid"]),
        ("throughput with a quarter constrained ÷ with none", spread),
    ]
    publish(args.page, "structured", table(["", "measured"], rows))


if __name__ == "__main__":
    main()
