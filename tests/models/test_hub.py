"""The hub's own client against a stand-in for the hub, on loopback."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.support.commands import as_json
from tests.support.gguf_blocks import write_mixed_gguf

COMMIT = "c" * 40
TEMPLATES = [
    "chat_template.json",
    "processor_config.json",
    "additional_chat_templates/tool_use.jinja",
]
# The client reads its settings once, so it runs in a process of its own.
FETCH = """
import json, sys
from headway.core.errors import ModelError
from headway.weights.source import find_config, find_model

found = {}
for name in sys.argv[1:]:
    for find in (find_model, find_config):
        try:
            found[f"{find.__name__} {name}"] = str(find(name))
        except ModelError as error:
            found[f"{find.__name__} {name}"] = str(error)
print(json.dumps(found))
"""


def handler(files):
    listing = [
        {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        for name, data in files.items()
    ]

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            if "/private" in path:
                self.refuse("RepoNotFound", "Invalid username or password.")
            elif "/tree/" in path:
                self.answer(200, json.dumps(listing).encode())
            elif path.startswith("/api/"):
                siblings = [{"rfilename": name} for name in files]
                self.answer(200, json.dumps({"id": "a/b", "sha": COMMIT, "siblings": siblings}))
            elif "/gated" in path:
                self.refuse("GatedRepo", "Access to this model is restricted.")
            else:
                data = files[path.split("/", 5)[5]]
                etag = hashlib.sha1(data).hexdigest()
                headers = {"ETag": etag, "X-Repo-Commit": COMMIT}
                if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                    self.answer(206, data[int(wanted[1]) : int(wanted[2]) + 1], headers)
                else:
                    self.answer(200, data, headers)

        def do_HEAD(self):
            self.do_GET()

        def refuse(self, code, message):
            self.answer(401, b"", {"X-Error-Code": code, "X-Error-Message": message})

        def answer(self, status, body, headers=None):
            body = body.encode() if isinstance(body, str) else body
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **(headers or {})}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    return Hub


def fetch(files, home, *names, reachable=True, program=FETCH):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler(files)) as hub:
        threading.Thread(target=hub.serve_forever).start()
        environment = {name: text for name, text in os.environ.items() if "HF_" not in name} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "0" if reachable else "1",
        }
        try:
            printed = subprocess.check_output(
                [sys.executable, "-c", program, *names], env=environment
            )
        finally:
            hub.shutdown()
    return json.loads(printed)


@pytest.fixture(scope="module")
def found(tiny, tmp_path_factory):
    files = {file.name: file.read_bytes() for file in tiny.iterdir()}
    files |= {name: name.encode() for name in (*TEMPLATES, "pytorch_model.bin", "m-Q8_0.gguf")}
    names = ["team/open", "hf.co/team/open", "team/gated", "team/gated:Q8_0", "team/private"]
    return fetch(files, tmp_path_factory.mktemp("hub"), *names)


def test_a_repository_with_both_formats_gives_its_safetensors(found):
    assert found["find_model hf.co/team/open"] == found["find_model team/open"]
    assert not Path(found["find_model team/open"], "m-Q8_0.gguf").exists()


def test_gguf_as_it_is_published(tmp_path):
    whole = write_mixed_gguf(tmp_path, ["Q4_K"]).read_bytes()
    write_mixed_gguf(tmp_path, ["Q8_0"], "m-Q8_0.gguf", split_max_tensors=20)
    files = {f"Q8_0/{part.name}": part.read_bytes() for part in tmp_path.glob("m-Q8_0-*")}
    files |= {"m-Q4_K_M.gguf": whole, "m-UD-Q4_K_XL.gguf": whole, "mmproj-Q4_K_M.gguf": b""}
    files["config.json"] = b'{"model_type": "llama"}'
    expected = {
        "team/m-GGUF": "m-Q4_K_M.gguf",
        "team/m-GGUF:latest": "m-Q4_K_M.gguf",
        "team/m-GGUF:q8_0": "m-Q8_0-00001-of-00002.gguf",
        "hf.co/team/m-GGUF:UD-Q4_K_XL": "m-UD-Q4_K_XL.gguf",
        "https://huggingface.co/team/m-GGUF:Q4_K_XL": "m-UD-Q4_K_XL.gguf",
    }
    for reachable in (True, False):
        found = fetch(files, tmp_path / "hub", *expected, reachable=reachable)
        for name, file in expected.items():
            assert Path(found[f"find_model {name}"]).name == file
            assert "Config object" in found[f"find_config {name}"]
    assert list((tmp_path / "hub").rglob("mmproj-Q4_K_M.gguf"))

    del files["m-Q4_K_M.gguf"]
    message = fetch(files, tmp_path / "other", "team/m-GGUF")["find_model team/m-GGUF"]
    assert "has no Q4_K_M" in message
    assert "It has Q8_0, UD-Q4_K_XL; name one, as in team/m-GGUF:Q8_0" in message


@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_a_model_is_sized_from_its_headers_and_no_weights_are_fetched(tiny, tmp_path, kind):
    local, folder = tiny, tiny
    if kind == "gguf":
        folder = tmp_path / "files"
        folder.mkdir()
        write_mixed_gguf(folder, ["Q4_K", "Q6_K"], "m-Q4_K_M.gguf", split_max_tensors=20)
        local = min(folder.glob("*.gguf"))
    files = {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}
    flags, program = ["--memory", "1GB"], "from headway.cli.main import main; main()"
    remote = fetch(files, tmp_path / "hub", "size", "team/m", *flags, "--json", program=program)
    expected = as_json("size", local, *flags)
    assert remote["weight_bytes"] == pytest.approx(expected["weight_bytes"], rel=0.01)
    assert remote["parameters"] == expected["parameters"]
    assert remote["bytes_per_request"] == expected["bytes_per_request"]
    assert not list((tmp_path / "hub").rglob(f"*.{kind}"))


def test_every_file_that_may_hold_a_template_is_fetched(found):
    folder = found["find_model team/open"]
    for name in (*TEMPLATES, "model.safetensors"):
        assert Path(folder, name).exists(), name
    assert not Path(folder, "pytorch_model.bin").exists()


@pytest.mark.parametrize("find", ["find_model", "find_config"])
@pytest.mark.parametrize(
    ("name", "reason"),
    [("team/gated", "is gated"), ("team/gated:Q8_0", "is gated"), ("team/private", "is private")],
)
def test_a_refusal_gives_its_reason_and_the_remedy(found, find, name, reason):
    message = found[f"{find} {name}"]
    assert reason in message
    assert "HF_TOKEN" in message


MANAGE = """
import json, sys
from tests.support.commands import as_json, printed, refusal

def names():
    return [each["name"] for each in as_json("list")["models"]]

seen = [names()]
printed("pull", "team/m:Q8_0", "team/m:Q4_K_M", "team/plain")
printed("size", "team/config-only", "--memory", "1GB")
seen += [names(), printed("list")]
seen += [refusal("remove", "team/m"), refusal("remove", "team/plain", "x/y")]
printed("remove", "team/m:q8_0")
seen.append(names())
printed("remove", "team/m", "hf.co/team/plain")
print(json.dumps([*seen, names()]))
"""


@pytest.mark.slow
def test_models_are_pulled_listed_and_removed(tiny, tmp_path):
    files = {file.name: file.read_bytes() for file in tiny.iterdir()}
    files |= {"m-Q8_0.gguf": b"eight", "m-Q4_K_M.gguf": b"four"}
    empty, pulled, listing, vague, absent, fewer, none = fetch(files, tmp_path, program=MANAGE)
    assert empty == none == []
    assert pulled == ["team/m:Q4_K_M", "team/m:Q8_0", "team/plain"]
    assert all(name in listing for name in pulled)
    assert vague == "name one of team/m:Q4_K_M, team/m:Q8_0"
    assert "x/y is not in" in absent
    assert fewer == ["team/m:Q4_K_M", "team/plain"]
    assert [each.name for each in tmp_path.glob("hub/models--*")] == ["models--team--config-only"]
