"""Embedding beside ONNX Runtime and OpenVINO, and chat while passages are indexed."""

import argparse
import asyncio
import json
import os
import random
import statistics
import subprocess
import time
from base64 import b64decode
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path

import aiohttp
import numpy as np

from benchmarks import servers
from benchmarks.real_text import read_prompts
from benchmarks.report import figure, publish, table
from headway import LLM
from headway.backends.cpu import host

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
PEERS = ["ONNX Runtime", "ONNX Runtime, fused", "OpenVINO"]
PASSAGES, PER_REQUEST, IN_FLIGHT = 2000, 64, 2
QUERY = "Which river runs through the capital of France?"
STREAMS = 4

Embed = Callable[[list[str], int], tuple[float, np.ndarray]]
"""From texts and a batch size, to the seconds and the vectors."""


def passages_of(questions: Path) -> list[str]:
    """Runs of 8 to 180 words from news and Wikipedia."""
    prompts, rng = read_prompts(questions), random.Random(0)
    words = " ".join(prompts["summary"] + prompts["retrieval"]).split()
    starts = [rng.randrange(len(words) - 180) for _ in range(PASSAGES)]
    return [" ".join(words[at : at + round(8 * (180 / 8) ** rng.random())]) for at in starts]


async def index(http: aiohttp.ClientSession, texts: list[str], per_request: int) -> np.ndarray:
    turns = asyncio.Semaphore(IN_FLIGHT)

    async def send(some: list[str]) -> list[np.ndarray]:
        body = {"input": some, "encoding_format": "base64", "truncate_prompt_tokens": -1}
        async with turns, http.post("/v1/embeddings", json=body) as reply:
            reply.raise_for_status()
            data = (await reply.json())["data"]
        return [np.frombuffer(b64decode(each["embedding"]), np.float32) for each in data]

    batches = [texts[at : at + per_request] for at in range(0, len(texts), per_request)]
    return np.concatenate(await asyncio.gather(*map(send, batches)))


@contextmanager
def headway() -> Iterator[Embed]:
    async def timed(url: str, texts: list[str], per_request: int) -> tuple[float, np.ndarray]:
        async with servers.session(url) as http:
            started = time.perf_counter()
            vectors = await index(http, texts, per_request)
            return time.perf_counter() - started, vectors

    with servers.headway(EMBEDDER, "--quantization", "int8") as server:
        yield lambda texts, size: asyncio.run(timed(server.url, texts, size))


@contextmanager
def peer(name: str, peers: Path) -> Iterator[Embed]:
    script = Path(__file__).with_name("embedding_peers.py")
    command = [peers / "embedding/bin/python", "-P", script, name, str(host.default_threads())]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # NumPy's own threads would spin beside the runtime's.
    settings = os.environ | servers.QUIET | {"OPENBLAS_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=settings, **pipes) as process:

        def embed(texts: list[str], size: int) -> tuple[float, np.ndarray]:
            print(json.dumps([texts, size]), file=process.stdin, flush=True)
            seconds, vectors = json.loads(process.stdout.readline())
            return seconds, np.array(vectors)

        yield embed


def embedding(args: argparse.Namespace, passages: list[str]) -> str:
    sample = passages[:300]
    results = LLM(EMBEDDER).embed(sample, truncate_prompt_tokens=-1, use_tqdm=False)
    exact = np.array([each.outputs.embedding for each in results])
    with ExitStack() as stack:
        engines = {"Headway, over HTTP": stack.enter_context(headway())}
        sizes = dict.fromkeys(engines, PER_REQUEST)
        for name in PEERS:
            embed = engines[name] = stack.enter_context(peer(name, args.peers))
            embed(sample, 8)
            sizes[name] = min((1, 4, 8, 32), key=lambda size: embed(sample, size)[0])
        rates, waits, cosines = {n: [] for n in engines}, {n: [] for n in engines}, {}
        for _ in range(args.rounds):
            for name, embed in engines.items():
                seconds, vectors = embed(passages, sizes[name])
                rates[name].append(len(passages) / seconds)
                cosines[name] = (vectors[: len(sample)] * exact).sum(axis=1).min()
                waits[name] += [embed([QUERY], 1)[0] for _ in range(30)]
                time.sleep(0.5)  # Until its threads have stopped spinning.
    ours = next(iter(rates.values()))
    rows = [
        [
            name,
            sizes[name],
            figure(statistics.median(rates[name])),
            f"{statistics.median(np.divide(ours, rates[name])):.2f}",
            figure(1000 * statistics.median(waits[name])),
            f"{cosines[name]:.4f}",
        ]
        for name in engines
    ]
    header = ["", "batch", "passages/s", "Headway's ratio", "one query, ms", "least cosine"]
    return table(header, rows)


async def chat(http: aiohttp.ClientSession, tokens: int, seed: int) -> list[float]:
    """Returns the gaps between its tokens."""
    messages = [{"role": "user", "content": f"Tell me story number {seed}."}]
    body = {"messages": messages, "max_tokens": tokens, "ignore_eos": True, "seed": seed}
    # With logprobs, a token that is only part of a character is an event too.
    body |= {"stream": True, "logprobs": True}
    async with http.post("/v1/chat/completions", json=body) as reply:
        reply.raise_for_status()
        times = [time.perf_counter() async for line in reply.content if b'"logprob"' in line]
    return [later - earlier for earlier, later in pairwise(times)]


async def share(url: str, passages: list[str], tokens: int) -> list[float]:
    """Seconds apart and together, and the 99th percentile and the longest of the gaps together."""

    async def timed(*work) -> tuple[float, list]:
        started = time.perf_counter()
        results = await asyncio.gather(*work)
        return time.perf_counter() - started, results

    async with servers.session(url) as http:
        chatting, _ = await timed(*(chat(http, tokens, seed) for seed in range(STREAMS)))
        indexing, _ = await timed(index(http, passages, PER_REQUEST))
        chats = [chat(http, tokens, seed) for seed in range(STREAMS)]
        together, (_, *gaps) = await timed(index(http, passages, PER_REQUEST), *chats)
    return [chatting + indexing, together, *np.percentile(np.concatenate(gaps), [99, 100])]


def sharing(args: argparse.Namespace, passages: list[str]) -> str:
    flags = ["--quantization", "int8", "--itl-budget-ms", args.budget_ms]
    with servers.headway(servers.MODEL, EMBEDDER, *flags) as server:
        asyncio.run(share(server.url, passages[:200], 20))
        rounds = [asyncio.run(share(server.url, passages, args.tokens)) for _ in range(args.rounds)]
    rows = [
        [
            n,
            figure(apart),
            figure(both),
            f"{1 - apart / both:.1%}",
            *(figure(1000 * g) for g in gaps),
        ]
        for n, (apart, both, *gaps) in enumerate(rounds, 1)
    ]
    header = [
        "round",
        "one after the other, s",
        "together, s",
        "lost",
        "p99 gap, ms",
        "longest, ms",
    ]
    return table(header, rows)


def main() -> None:
    parts = {part.__name__: part for part in (embedding, sharing)}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("questions", type=Path, help="Spec-Bench's question.jsonl")
    add("--peers", type=Path, default=Path("peers"), help="the folder of install_peers.sh")
    add("--only", nargs="+", choices=parts, default=parts)
    add("--rounds", type=int, default=3)
    add("--budget-ms", type=int, default=100)
    add("--tokens", type=int, default=200, help="in each reply, enough to outlast the indexing")
    add("--page", type=Path)
    args = parser.parse_args()
    for name in args.only:
        publish(args.page, name, parts[name](args, passages_of(args.questions)))


if __name__ == "__main__":
    main()
