"""Sends an embedder or a reranker inputs of many lengths, one request at a time."""

import asyncio
import random
import time

from headway.core.errors import OptionError
from headway.loadtest.client import WORDS, Endpoint
from headway.models.pooling import Task

_INPUTS_AT_ONCE = (1, 1, 1, 4, 8)
_LONGEST = 2048


def send_inputs(endpoint: Endpoint, task: Task, context: int, seconds: float) -> list[float | None]:
    """For each request, how long it took if it had one input."""
    rng, waits = random.Random(0), []

    def text() -> str:
        return " ".join(rng.choices(WORDS, k=round(min(context, _LONGEST) ** rng.uniform(0.4, 1))))

    async def run() -> None:
        deadline = time.monotonic() + seconds
        route = f"{endpoint.root}/v1/{'embeddings' if task == 'embed' else 'rerank'}"
        async with endpoint.session() as http:
            while time.monotonic() < deadline:
                texts = [text() for _ in range(rng.choice(_INPUTS_AT_ONCE))]
                body = {"input": texts} if task == "embed" else {"query": "?", "documents": texts}
                sent = time.monotonic()
                async with http.post(route, json={**body, "truncate_prompt_tokens": -1}) as reply:
                    answer = await reply.text()
                if not reply.ok:
                    raise OptionError(f"the server refused an input: {answer:.200}")
                waits.append(time.monotonic() - sent if len(texts) == 1 else None)

    asyncio.run(run())
    return waits
