"""The kernels from other compilers, under sanitizers and on Arm, against the NumPy reference."""

import os
import platform
import subprocess
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers

from benchmarks.fidelity import log_softmax
from headway import SamplingParams
from headway.backends.cpu import _native, executor, packing
from headway.backends.cpu.lowering import lower
from headway.backends.reference import executor as reference_executor
from headway.backends.reference.sampling import draw, sample
from headway.config.options import Options
from headway.core.sequence import Draft
from headway.core.step import DRAW
from headway.loader.vision import open_vision
from headway.models.families import build_program
from headway.weights.source import open_checkpoint
from tests.support.accuracy import EVERY_EXPERT, REROUTED, assert_errors_within, with_every_expert
from tests.support.checkpoints import FAMILIES, WIDE, WIDE_MIXTURE, write_checkpoint
from tests.support.compressed import write_mixed_folder
from tests.support.encoders import cosines
from tests.support.engines import engine_of, native, random_prompt, reference
from tests.support.gguf_blocks import write_mixed_gguf
from tests.support.recording import Recorder
from tests.support.vision import asking, photograph

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
RUNNABLE = _native.instruction_sets()


class Build(NamedTuple):
    compiler: str
    flags: str
    instruction_sets: list[str]
    """Only these are compiled, since each takes about half a minute."""
    threads: tuple[int, ...]
    skips: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()
    emulator: tuple[str, ...] = ()


BUILDS = {
    "asan": Build(
        "g++",
        # The define lets a CPU whose only VNNI is AVX-512's run the AVX2 VNNI kernels.
        "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all -DHEADWAY_EVEX_VNNI",
        sorted({*RUNNABLE, "avx2_vnni"}) if "avx512_vnni" in RUNNABLE else RUNNABLE,
        threads=(1, 3),
    ),
    "clang": Build(
        "clang++",
        # The define leaves out every call that only Linux has, as a build on macOS would.
        "-O3 -DNDEBUG -stdlib=libc++ -Werror -DHEADWAY_POSIX_ONLY",
        # One for each vector layer. The next build has the portable one.
        [name for name in RUNNABLE if name in (RUNNABLE[0], "avx2")],
        threads=(3,),
    ),
    # ThreadSanitizer does not see an access of more than 16 bytes, as those of AVX are.
    "tsan": Build(
        "clang++",
        "-O1 -g1 -fsanitize=thread",
        ["portable"],
        threads=(3, 16, 128),
        skips=("bf16", "fp16", "fp32", "int8", "gemma3"),
    ),
    "arm": Build(
        "aarch64-linux-gnu-g++",
        "-O3 -DNDEBUG",
        ["neon"],
        threads=(1, 3),
        settings=("-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"),
        emulator=("qemu-aarch64", "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu"),
    ),
}


class Case(NamedTuple):
    fields: dict
    mean: float
    worst: float
    """These two bound the error in a logprob."""
    quantization: str = "none"
    kv_dtype: str = "auto"
    length: int = 270
    write: Callable = write_checkpoint
    guesses: bool = False


CASES = {
    "bf16": Case({"attention_bias": True, "mlp_bias": True}, 0.01, 0.1),
    "fp16": Case({"dtype": torch.float16, "head_dim": 64}, 0.015, 0.12, kv_dtype="int8"),
    "fp32": Case({"dtype": torch.float32, "head_dim": 2}, 0.01, 0.1),
    "int8": Case({"head_dim": 80}, 0.05, 0.4, "int8"),
    "int4": Case({}, 0.4, 2.5, "int4", "int8"),
    "gemma3": Case(FAMILIES["gemma3"], 0.03, 0.25),
    "qwen3.5": Case(FAMILIES["qwen3.5"], 0.03, 0.25),
    "experts": Case(FAMILIES["experts"], 0.03, REROUTED),
    "small gemma4": Case(FAMILIES["small gemma4"], 0.03, 0.25, length=70),
    "gpt-oss": Case(with_every_expert(FAMILIES["gpt-oss experts"]), 0.03, 0.25, length=40),
    "nemotron-h": Case(FAMILIES["nemotron-h experts"], 0.03, REROUTED, length=40),
    "delta guesses": Case(FAMILIES["qwen3.5"], 0.03, 0.25, length=20, guesses=True),
    "mamba guesses": Case(FAMILIES["nemotron-h"], 0.03, 0.25, length=20, guesses=True),
    "latent": Case(FAMILIES["latent"], 0.03, 0.25, kv_dtype="int8", length=70),
    "every expert": Case(EVERY_EXPERT, 0.03, 0.25, length=70),
    "strips": Case(WIDE, 0.05, 0.4, "int8", length=20),
    "shared expert": Case(with_every_expert(WIDE_MIXTURE), 0.03, 0.25, length=20),
    "gguf": Case({}, 0.05, 0.4, length=40, write=write_mixed_gguf),
    "gguf strips": Case({"inner": 6400}, 0.05, 0.4, length=3, write=write_mixed_gguf),
    "grouped": Case({}, 0.05, 0.4, length=40, write=write_mixed_folder),
    "long": Case(
        {"max_position_embeddings": 2048, "intermediate_size": 20}, 0.01, 0.1, length=1100
    ),
}
PARAMS = SamplingParams(
    seed=1,
    max_tokens=6,
    min_tokens=6,
    logprobs=20,
    prompt_logprobs=0,
    top_k=90,
    top_p=0.9,
    frequency_penalty=1,
    logit_bias={300: 2},
)


class Expected(NamedTuple):
    owner: str
    logprobs: np.ndarray
    """Of every token, so that a draw that differs from the reference's is still compared."""
    least: int
    most: int
    """The range of tokens that it may give."""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stdout


def compile_replay(build, folder):
    """Returns the command that runs it."""
    settings = [
        f"-DCMAKE_CXX_COMPILER={build.compiler}",
        f"-DCMAKE_CXX_FLAGS={build.flags}",
        f"-DHEADWAY_INSTRUCTION_SETS={';'.join(build.instruction_sets)}",
        *build.settings,
    ]
    run("cmake", "-S", ROOT, "-B", folder, *settings)
    run("cmake", "--build", folder, "--parallel", str(os.cpu_count()))
    command = [*build.emulator, folder / "replay"]
    assert sorted(run(*command).split()) == sorted(build.instruction_sets)
    return command


@pytest.fixture(scope="module", params=BUILDS)
def replay(request, tmp_path_factory):
    if request.param == "arm" and platform.machine() != "x86_64":
        pytest.skip("the other tests run NEON natively here")
    build = BUILDS[request.param]
    return compile_replay(build, tmp_path_factory.mktemp(request.param)), build


def test_the_pool_and_the_cut_of_products(replay):
    (*emulator, program), _ = replay
    assert run(*emulator, program.with_name("threads"), timeout=300) == "passed\n"


def expectation(logits, row, slack):
    """Rounding moves the edges between tokens, as a slightly different random number would."""
    least = most = row.target
    if row.target == DRAW:
        fields = row._asdict() | {"banned_ids": row.banned_ids}
        low, high = row.uniform - slack, row.uniform + slack
        least = draw(logits, SimpleNamespace(**fields, uniform=low)) if low > 0 else 0
        most = draw(logits, SimpleNamespace(**fields, uniform=high)) if high < 1 else len(logits)
    return Expected(row.slot.request.id, log_softmax(logits), least, most)


def guess_two_of_three(scheduler, results):
    """So that recurrent layers replay some guesses and drop others."""
    replies = {len(each.prompt_token_ids): each.outputs[0] for each in results}
    schedule = scheduler.schedule

    def guess_and_schedule(now):
        for sequence in scheduler.running:
            right = replies[sequence.prompt_length].token_ids[sequence.reply_length :][:2]
            sequence.draft = Draft((*right, 0))
        return schedule(now)

    scheduler.schedule = guess_and_schedule


def record(folder, case, monkeypatch):
    """Serves a mixed load on the reference. Returns its script, and what each output should be."""
    options = {"max_num_batched_tokens": 101, "enable_prefix_caching": False, "speculation": False}
    llm = reference(folder, **options)
    prompts = [random_prompt(length) for length in (case.length, 1, 17, case.length)]
    if case.guesses:
        guess_two_of_three(
            engine_of(llm).scheduler, reference(folder, **options).generate(prompts, PARAMS)
        )
    engine, program, recorder = engine_of(llm), llm._model.program, Recorder()
    for module in (executor, packing):
        monkeypatch.setattr(module, "_native", recorder.module)
    limits = engine.scheduler.config
    model = lower(packing.Packing(program, open_checkpoint(folder), case.quantization, ""))
    scribe = executor.CpuExecutor(model, limits.most_pages, limits.block_size, case.kv_dtype)
    oracle, expected = engine.executor.run, []

    def run_both(step):
        scribe.run(step)
        return oracle(step)

    def note_and_sample(logits, row):
        expected.append(expectation(logits, row, slack=0.02 + case.mean / 4))
        return sample(logits, row)

    engine.executor.run = run_both
    monkeypatch.setattr(reference_executor, "sample", note_and_sample)
    llm.generate(prompts, PARAMS)
    return "\n".join(recorder.lines), expected


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    @cache
    def recording(name):
        folder = CASES[name].write(tmp_path_factory.mktemp("case"), **CASES[name].fields)
        with pytest.MonkeyPatch.context() as monkeypatch:
            return record(folder, CASES[name], monkeypatch)

    return recording


@pytest.mark.parametrize("name", CASES)
def test_each_instruction_set_agrees_with_the_reference_and_itself(replay, recorded, name):
    command, build = replay
    if name in build.skips:
        pytest.skip("another case divides its work among threads in the same way")
    script, expected = recorded(name)
    for instruction_set in build.instruction_sets:
        outputs = {run(*command, instruction_set, str(n), input=script) for n in build.threads}
        assert len(outputs) == 1, f"{instruction_set} depends on the thread count"
        errors, by_request = [], defaultdict(list)
        for line, row in zip(outputs.pop().splitlines(), expected, strict=True):
            token, logprob = line.split()
            assert row.least <= int(token) <= row.most, instruction_set
            errors.append(float(logprob) - row.logprobs[int(token)])
            by_request[row.owner].append(line)
        assert_errors_within(errors, CASES[name].mean, CASES[name].worst, instruction_set)
        # The two long prompts are the same, and were cut into different chunks.
        assert by_request["0-0"] == by_request["3-0"] != []


@pytest.mark.parametrize(("quantization", "least"), [("none", 0.99999), ("int8", 0.999)])
def test_an_encoder_agrees_with_transformers_whole_and_in_pieces(
    replay, embedder, quantization, least, monkeypatch
):
    inputs = [[token % 301 for token in range(7, 7 + length)] for length in (1, 17, 200, 66)]
    oracle = transformers.AutoModel.from_pretrained(embedder)
    with torch.no_grad():
        expected = np.stack([oracle(torch.tensor([each]))[0][0].mean(0) for each in inputs])
    recorder, checkpoint = Recorder(), open_checkpoint(embedder)
    monkeypatch.setattr(packing, "_native", recorder.module)
    lower(packing.Packing(build_program(checkpoint.config), checkpoint, quantization, ""))
    recorder.encoder()
    tokens = [token for each in inputs for token in each]
    for ends in ([len(tokens)], [*range(5, len(tokens), 37), len(tokens)]):
        recorder.start(tokens, [0] * len(tokens), list(map(len, inputs)), [0] * len(inputs))
        for end in ends:
            recorder.advance(end)
        recorder.result()
    (command, build), script = replay, "\n".join(recorder.lines)
    for name in build.instruction_sets:
        outputs = [run(*command, name, str(n), input=script) for n in build.threads]
        (line,) = {line for output in outputs for line in output.splitlines()}
        assert cosines(np.float32(line.split()).reshape(expected.shape), expected).min() > least


@cache
def record_an_image(folder):
    """Scripts for a tower and its model, each with what the installed build gives."""
    llm = native(folder, max_num_batched_tokens=37, speculation=False)
    engine, checkpoint = engine_of(llm), open_checkpoint(folder)
    engine.scheduler.budget.allowance = 0
    tower, files, _ = open_vision(checkpoint, llm._model.tokenizer, 301, Options())
    of_tower, of_model, limits = Recorder(), Recorder(), engine.scheduler.config
    steps, pieces, encoder = [], [], engine.image_encoder
    run_step, encode = engine.executor.run, encoder.encode
    engine.executor.run = lambda step: steps.append(step) or run_step(step)
    encoder.encode = lambda piece: pieces.append(piece) or encode(piece)
    # The bias fixes the reply, which rounding could otherwise tip.
    params = SamplingParams(max_tokens=3, temperature=0, logprobs=0, logit_bias={9: 100})
    (result,) = llm.chat([asking("of " * 110, photograph(size=(60, 40)), "the keys")], params)
    image = pieces[0].image
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(packing, "_native", of_tower.module)
        lower(packing.Packing(tower.program, files, "none", ""))
        of_tower.encoder()
        of_tower.start_image(image.pixels, image.height, image.width)
        for piece in pieces[:3] + pieces[-1:]:
            of_tower.advance_stages(piece.end)
        of_tower.result()
        for module in (executor, packing):
            monkeypatch.setattr(module, "_native", of_model.module)
        model = lower(packing.Packing(tower.seen_by(llm._model.program), checkpoint, "none", ""))
        scribe = executor.CpuExecutor(model, limits.most_pages, limits.block_size, "auto")
        scribe.tower = encoder
        for step in steps:
            scribe.run(step)
    (reply,) = result.outputs
    drawn = [
        (token, top[token].logprob)
        for token, top in zip(reply.token_ids, reply.logprobs, strict=True)
    ]
    return [(of_tower.lines, encoder._embeddings[image.digest]), (of_model.lines, np.array(drawn))]


@pytest.mark.parametrize("family", ["qwen3.5", "gemma3", "small gemma4"])
def test_images_give_the_same_in_each_build(replay, seeing, family):
    (command, build), seen = replay, record_an_image(seeing(family))
    for (lines, expected), name in product(seen, build.instruction_sets):
        (output,) = {run(*command, name, str(n), input="\n".join(lines)) for n in build.threads[:2]}
        np.testing.assert_allclose(np.float32(output.split()), expected.ravel(), atol=0.15)
