"""SmolVLM's first token beside llama.cpp's server, and text streams while images arrive."""

import argparse
import asyncio
import io
import resource
import secrets
import statistics
import time
from base64 import b64decode, b64encode
from functools import partial
from pathlib import Path

import aiohttp
import numpy as np
import psutil
from PIL import Image
from sklearn.datasets import load_sample_image

from benchmarks import servers
from benchmarks.report import figure, publish, table
from benchmarks.retrieval import STREAMS, chat

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = ("What is this building?", "What colour is the sky?")
_SPARE_BYTES = 256 * 2**20


def new_photograph() -> str:
    """A little noise keeps it out of every cache."""
    pixels = load_sample_image("china.jpg")
    noise = np.random.default_rng(secrets.randbits(32)).integers(2, size=pixels.shape, dtype="u1")
    Image.fromarray(pixels ^ noise).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{b64encode(file.getvalue()).decode()}"


async def first_token(http: aiohttp.ClientSession, url: str, question: str) -> tuple[float, int]:
    """The seconds, and the prompt's tokens."""
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1}
    started = time.perf_counter()
    async with http.post("/v1/chat/completions", json=body) as reply:
        reply.raise_for_status()
        return time.perf_counter() - started, (await reply.json())["usage"]["prompt_tokens"]


def first_tokens(args: argparse.Namespace) -> str:
    async def ask(server: str) -> list[tuple[float, int]]:
        async with servers.session(server) as http:
            url = new_photograph()
            return [await first_token(http, url, question) for question in QUESTIONS]

    model, tower = (args.llama_cpp / name for name in ("SmolVLM-Q8_0.gguf", "mmproj-Q8_0.gguf"))
    starts = {
        "Headway, int8": partial(servers.headway, MODEL, "--quantization", "int8"),
        "Headway, Q8_0 files": partial(servers.headway, model, "--mmproj", tower),
    }
    llama_cpp = partial(servers.llama_cpp, args.llama_cpp, model, "--mmproj", tower, "-np", 1)
    for flash in ("on", "off"):
        starts[f"llama.cpp, Q8_0 files, `-fa {flash}`"] = partial(llama_cpp, "-fa", flash)
    runs = {name: [] for name in starts}
    for _ in range(args.rounds):
        for name, start in starts.items():
            with start() as server:
                runs[name].append(asyncio.run(ask(server.url)))
    peers = [np.array(rounds)[:, 0, 0] for name, rounds in runs.items() if "llama.cpp" in name]
    theirs, rows = min(peers, key=np.median), []
    for name, rounds in runs.items():
        first, second = np.array(rounds)[:, :, 0].T
        ratios = (f"{statistics.median(each):.2f}" for each in (theirs / first, first / second))
        rows.append(
            [name, rounds[0][0][1], *(figure(np.median(t)) for t in (first, second)), *ratios]
        )
    header = ["", "prompt", "first, s", "second, s", "llama.cpp's best ÷ this", "first ÷ second"]
    return table(header, rows)


def streams(args: argparse.Namespace) -> str:
    async def run(server: str) -> list[float]:
        async def send_images() -> None:
            for url in urls:
                waits.append((await first_token(http, url, QUESTIONS[0]))[0])

        urls, waits = [new_photograph() for _ in range(20)], []
        async with servers.session(server) as http:
            sending = asyncio.create_task(send_images())
            gaps = await asyncio.gather(*(chat(http, args.tokens, n) for n in range(STREAMS)))
            sending.cancel()
        return [
            len(waits),
            np.median(waits),
            *1000 * np.percentile(np.concatenate(gaps), [50, 99, 100]),
        ]

    with servers.headway(MODEL, "--quantization", "int8", "--itl-budget-ms", 100) as server:
        rows = [[n + 1, *map(figure, asyncio.run(run(server.url)))] for n in range(args.rounds)]
    header = ["round", "images", "their first token, s", "median gap, ms", "p99, ms", "longest, ms"]
    return table(header, rows)


def bad_files(args: argparse.Namespace) -> str:
    photograph = b64decode(new_photograph().partition(",")[2])
    Image.new("1", (30_000, 30_000)).save(huge := io.BytesIO(), "PNG")
    files = {
        "a small PNG of 30,000 × 30,000 pixels": huge.getvalue(),
        "the first half of the photograph": photograph[: len(photograph) // 2],
        "text": b"This is not an image.",
    }

    async def refusal_ms(server: str, file: bytes) -> float:
        async with servers.session(server) as http:
            started = time.perf_counter()
            try:
                await first_token(http, f"data:image/png;base64,{b64encode(file).decode()}", "?")
            except aiohttp.ClientResponseError as error:
                if error.status == 400:
                    return 1000 * (time.perf_counter() - started)
        raise RuntimeError("the file did not get 400")

    with servers.headway(MODEL, "--quantization", "int8") as server:
        room = psutil.Process(server.pid).memory_info().data + _SPARE_BYTES
        resource.prlimit(server.pid, resource.RLIMIT_DATA, (room, room))
        rows = [
            [name, figure(max(asyncio.run(refusal_ms(server.url, file)) for _ in range(5)))]
            for name, file in files.items()
        ]
    return table(["file", "slowest of five refusals, ms"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (first_tokens, streams, bad_files)}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--llama-cpp", type=Path, default=Path("peers/llama.cpp"), help="holds build/ and the files"
    )
    add("--only", nargs="+", choices=parts, default=parts)
    add("--rounds", type=int, default=3)
    add("--tokens", type=int, default=600, help="in each stream")
    add("--page", type=Path)
    args = parser.parse_args()
    for name in args.only:
        publish(args.page, name, parts[name](args))


if __name__ == "__main__":
    main()
