"""Each guide's commands, as it gives them, and the results that it promises."""

import hashlib
import json
import re
import shutil

import pytest
from huggingface_hub import hf_hub_download

from headway.weights.source import find_model
from headway.workloads.traces import read_trace
from tests.support.checkpoints import SMOL
from tests.support.guides import ROOT
from tests.support.llama_cpp import convert

pytestmark = pytest.mark.slow

CHAT = "HuggingFaceTB/SmolLM2-360M-Instruct"


@pytest.fixture(autouse=True)
def prepared(reader):
    reader.use_free_ports()
    find_model(CHAT)


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    return convert(
        find_model(CHAT), tmp_path_factory.mktemp("gguf") / "a.gguf", "--outtype", "q8_0"
    )


def link(path, target):
    path.parent.mkdir(parents=True)
    path.symlink_to(target)


def test_serving_a_gguf_file(reader, gguf):
    link(reader.home / "models/model-Q4_K_M.gguf", gguf)
    reader.follow("docs/guides/gguf.md")
    assert re.search(r"holds 8.* yes", reader.output("headway size"), re.S)
    assert "Paris" in reader.output("curl")
    assert "Paris" in reader.output("headway chat")


def test_coming_from_another_server(reader, gguf):
    models, digest = reader.home / ".ollama/models", hashlib.sha256(b"").hexdigest()
    link(models / f"blobs/sha256-{digest}", gguf)
    layers = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{each}"}
        for kind, each in (("template", "0" * 64), ("model", digest))
    ]
    manifest = models / "manifests/registry.ollama.ai/library/smollm2/360m"
    manifest.parent.mkdir(parents=True)
    manifest.write_text(json.dumps({"layers": layers}))
    reader.follow("docs/guides/migrate.md")
    assert "Paris" in json.loads(reader.output("/api/chat"))["message"]["content"]
    assert json.loads(reader.output("1, 2, 3,"))["choices"][0]["text"] == " 4, 5,"
    assert re.search(r'"content": ?"(yes|no)".*"stop".*} 1.0', reader.output("/metrics"), re.S)


def test_a_retrieval_application(reader):
    for model in re.findall(r"model: (\S+)}", (ROOT / "docs/guides/retrieval.md").read_text()):
        find_model(model)
    reader.follow("docs/guides/retrieval.md")
    assert "tulip42" in reader.output("python ask.py")
    assert json.loads(reader.output("truncate"))["prompt_tokens"] == 256


def test_choosing_hardware(reader, real_models):
    model = "HuggingFaceTB/SmolLM3-3B"
    hf_hub_download(model, "config.json")
    find_model(model if real_models else SMOL)
    if not real_models:
        for command in ("calibrate {}", "plan {} --profile"):
            reader.replacements[command.format(model)] = command.format(SMOL)
        reader.replacements["--seconds 50"] = "--seconds 10"
    reader.follow("docs/guides/hardware.md")
    assert re.search(r"holds 40.* yes", reader.output("headway size"), re.S)
    ranges = r"^ (\S+), int8 +[\d,]+ \([\d,]+ to [\d,]+\) +1 \(1 to \d\) +yes"
    assert re.findall(ranges, reader.output("--price"), re.M) == ["l4", "rtx-4090"]
    verdicts = "for 40 users.*headway serve|too slow for a budget of 100 ms"
    assert re.search(verdicts, reader.output("--profile profile.json"), re.S)


def test_production(reader):
    shutil.copytree(ROOT / "deploy", reader.folder / "deploy")
    scraping = reader.folder / "deploy/prometheus.yml"
    scraping.write_text(scraping.read_text().replace("8000", reader.replacements["8000"]))
    reader.follow("docs/guides/production.md")
    refusal = json.loads(reader.output("ticket-17"))
    assert (refusal["key"], refusal["status"], refusal["field"]) == ("guests", 400, "temperature")
    assert '"model_name": "chat"' in reader.output("api/v1/query")
    assert reader.output(".error.code") == '"invalid_api_key"\n'
    traces = (reader.folder / name for name in ("trace.jsonl.1", "trace.jsonl"))
    assert [len(read_trace(trace)) for trace in traces] == [1, 1]
    assert "Draining" in reader.output("taken over")
    assert '"chat"' in reader.output("https://")
