"""Scores a peer that is a library, inside its own Python. Having no HTTP favours it."""

import argparse
import asyncio
import itertools
import json
from collections.abc import AsyncIterator

from benchmarks.workloads import TEMPERATURE, TOP_K, TOP_P, Job, score_all


class Library:
    """Steps the peer on the event loop's own thread, so that no thread competes with it."""

    def __init__(self) -> None:
        self.waiting: list[tuple[Job, asyncio.Queue[None]]] = []

    async def generate(self, job: Job) -> AsyncIterator[None]:
        tokens: asyncio.Queue[None] = asyncio.Queue()
        self.waiting.append((job, tokens))
        for _ in range(job.reply_tokens):
            yield await tokens.get()

    async def let_clients_run(self) -> None:
        for _ in range(4):
            await asyncio.sleep(0)

    async def serve(self) -> None:
        raise NotImplementedError


class OpenVino(Library):
    def __init__(self, model: str) -> None:
        import openvino_genai as genai

        super().__init__()
        scheduling = genai.SchedulerConfig()
        scheduling.max_num_seqs = 32
        scheduling.max_num_batched_tokens = 256
        scheduling.dynamic_split_fuse = True
        scheduling.cache_size = 2
        self.pipeline = genai.ContinuousBatchingPipeline(model, scheduling, "CPU")

    async def serve(self) -> None:
        import numpy as np
        import openvino
        import openvino_genai as genai

        running, ids = [], itertools.count()
        while True:
            while self.waiting:
                job, tokens = self.waiting.pop(0)
                config = genai.GenerationConfig(
                    max_new_tokens=job.reply_tokens,
                    ignore_eos=True,
                    do_sample=True,
                    temperature=TEMPERATURE,
                    top_k=TOP_K,
                    top_p=TOP_P,
                )
                prompt = openvino.Tensor(np.array([job.prompt], dtype=np.int64))
                running.append((self.pipeline.add_request(next(ids), prompt, config), tokens))
            if running:
                self.pipeline.step()
            for handle, tokens in running:
                while handle.can_read():
                    for output in handle.read().values():
                        for _ in output.generated_ids:
                            tokens.put_nowait(None)
            running = [r for r in running if r[0].get_status() == genai.GenerationStatus.RUNNING]
            await self.let_clients_run()


class Transformers(Library):
    """Static batches, as `generate` makes them: whoever waits runs until the longest is done."""

    def __init__(self, model: str) -> None:
        import torch
        import transformers

        super().__init__()
        place = torch.get_default_device()
        with torch.device("cpu"):
            loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
        self.model = loaded.to(place).requires_grad_(False)
        self.filters = transformers.LogitsProcessorList(
            [transformers.TopKLogitsWarper(TOP_K), transformers.TopPLogitsWarper(TOP_P)]
        )

    async def serve(self) -> None:
        import torch

        while True:
            await self.let_clients_run()
            batch, self.waiting = self.waiting, []
            if not batch:
                await asyncio.sleep(0.001)
                continue
            width = max(len(job.prompt) for job, _ in batch)
            ids = torch.tensor([[0] * (width - len(job.prompt)) + job.prompt for job, _ in batch])
            mask, cache = (ids != 0).long(), None
            for step in range(max(job.reply_tokens for job, _ in batch)):
                out = self.model(ids, attention_mask=mask, past_key_values=cache, logits_to_keep=1)
                scores = self.filters(ids, out.logits[:, -1].float() / TEMPERATURE)
                ids, cache = torch.multinomial(scores.softmax(-1), 1), out.past_key_values
                mask = torch.cat([mask, torch.ones_like(ids)], dim=1)
                for job, tokens in batch:
                    if step < job.reply_tokens:
                        tokens.put_nowait(None)
                await self.let_clients_run()


async def score_library(library: Library, names: list[str], seed: int) -> dict[str, float]:
    async with asyncio.TaskGroup() as tasks:
        serving = tasks.create_task(library.serve())
        figures = await score_all(library.generate, names, seed)
        serving.cancel()
    return figures


if __name__ == "__main__":
    libraries = {"openvino": OpenVino, "transformers": Transformers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=libraries)
    parser.add_argument("model")
    parser.add_argument("seed", type=int)
    parser.add_argument("workloads", nargs="+")
    args = parser.parse_args()
    library = libraries[args.library](args.model)
    print(json.dumps(asyncio.run(score_library(library, args.workloads, args.seed))))
