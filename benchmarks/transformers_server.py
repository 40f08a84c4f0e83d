"""transformers behind just enough HTTP to be load-tested. Its own server refuses `ignore_eos`."""

import argparse
import asyncio
import json
from contextlib import suppress

from aiohttp import web

from benchmarks.in_process import Transformers
from benchmarks.workloads import Job


async def main(model: str, host: str, port: int) -> None:
    library = Transformers(model)
    # The model runs on a loop of its own, so that a long step does not hold up the sockets.
    models_loop, loop = asyncio.new_event_loop(), asyncio.get_running_loop()

    async def complete(request: web.Request) -> web.StreamResponse:
        body, tokens = await request.json(), asyncio.Queue()
        job = Job(body["prompt"], body["max_tokens"])

        async def relay() -> None:
            async for _ in library.generate(job):
                loop.call_soon_threadsafe(tokens.put_nowait, None)

        asyncio.run_coroutine_threadsafe(relay(), models_loop)
        response = web.StreamResponse()
        with suppress(ConnectionError):
            await response.prepare(request)
            for left in reversed(range(job.reply_tokens)):
                await tokens.get()
                choice = {"text": "x", "finish_reason": None if left else "length"}
                await response.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
        return response

    async def describe(request: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": model}]})

    app = web.Application()
    app.add_routes([web.get(path, describe) for path in ("/health", "/v1/models")])
    app.add_routes([web.post("/v1/completions", complete)])
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, host, port).start()
    await asyncio.to_thread(models_loop.run_until_complete, library.serve())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, required=True)
    asyncio.run(main(**vars(parser.parse_args())))
