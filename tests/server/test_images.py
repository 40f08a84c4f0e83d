"""Images over HTTP: each protocol, the kinds of file, where they may come from, and the limits."""

import io
import os
import resource
import struct
import threading
import zlib
from base64 import b64encode
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import ollama
import psutil
import pytest
from PIL import Image, ImageOps

from headway.scheduler import admission
from tests.support.servers import Answer, process_server, run_headway, thread_server, wait_until
from tests.support.vision import data_url, photograph, saved

TEMPLE = photograph(size=(90, 60))
PNG = saved(TEMPLE)
BASE64 = b64encode(PNG).decode()
GREEDY = {"model": "test", "temperature": 0}


@pytest.fixture(scope="module")
def server(seeing):
    with thread_server(seeing("qwen3.5"), speculation=False) as running:
        yield running


def about(*urls, text="the keys"):
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*images, {"type": "text", "text": text}]}]


def seen(server):
    """What the engine was given for the latest request."""
    request = next(plan for plan in reversed(server.gate.plans) if plan)[0].request
    return request.prompt.tolist(), [image.digest for image in request.images]


def pixels(server, file):
    assert server.chat(messages=about(data_url(file)), max_tokens=1).status == 200
    return server.gate.plans[-1][0].request.images[0].pixels.astype(int)


def test_every_protocol_gives_the_model_the_same_prompt(server, tmp_path):
    chat = server.openai.chat.completions.create(
        **GREEDY, messages=about(data_url(PNG)), max_tokens=4
    )
    expected = seen(server)
    assert len(expected[1]) == 1
    tokenized = server.ask("/tokenize", {"messages": about(data_url(PNG))}).json
    assert (tokenized["tokens"], tokenized["count"]) == (expected[0], chat.usage.prompt_tokens)

    parts = [
        {"type": "input_image", "image_url": data_url(PNG)},
        {"type": "input_text", "text": "the keys"},
    ]
    source = {"type": "base64", "media_type": "image/png", "data": BASE64}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": "the keys"}]
    anthropic, client = (
        server.anthropic().messages,
        ollama.Client(f"http://127.0.0.1:{server.port}"),
    )
    asked = {"model": "test", "messages": [{"role": "user", "content": blocks}]}
    short = {"num_predict": 4}
    (tmp_path / "a temple.png").write_bytes(PNG)
    typed = f"/image '{tmp_path}/a temple.png'\nthe keys\n"
    for send in (
        lambda: server.openai.responses.create(
            **GREEDY, input=[{"role": "user", "content": parts}], max_output_tokens=4
        ),
        lambda: anthropic.create(**asked, max_tokens=4),
        lambda: client.chat(
            "test", [{"role": "user", "content": "the keys", "images": [PNG]}], options=short
        ),
        lambda: client.generate("test", "the keys", images=[PNG], options=short),
        lambda: run_headway("chat", f"127.0.0.1:{server.port}", "--max-tokens", 4, input=typed),
    ):
        server.gate.plans.clear()
        send()
        assert seen(server) == expected
    assert anthropic.count_tokens(**asked).input_tokens == len(expected[0])
    assert "vision" in client.show("test").capabilities


def test_a_tools_result_may_be_an_image(server):
    server.chat(messages=about(data_url(PNG)))
    _, expected = seen(server)
    call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    image = {"type": "image", "source": {"type": "base64", "data": BASE64}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [image]}
    turns = zip(("user", "assistant", "user"), ("Go.", [call], [result]), strict=True)
    messages = [{"role": role, "content": content} for role, content in turns]
    output = [{"type": "input_image", "image_url": data_url(PNG)}]
    items = [
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": output},
    ]
    for path, body in (
        ("/v1/messages", {"messages": messages, "max_tokens": 2}),
        ("/v1/responses", {"input": items, "max_output_tokens": 2}),
    ):
        assert server.ask(path, body).status == 200
        assert seen(server)[1] == expected


def test_a_placeholder_in_a_users_text_stays_text(server):
    answer = server.chat(messages=about(data_url(PNG), text="<|image_pad|>"))
    assert answer.status == 200
    (image,) = (request := server.gate.plans[-1][0].request).images
    assert (request.prompt == server.model.image_reader.row_id).sum() == image.tokens


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_photograph_is_turned_as_its_exif_says(server, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = saved(TEMPLE, "JPEG", exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    assert np.array_equal(pixels(server, file), pixels(server, saved(upright)))


def test_each_kind_of_file_looks_as_it_does_in_a_viewer(server):
    grey, few = TEMPLE.convert("L"), TEMPLE.quantize(16)
    half_hidden, on_white = TEMPLE.convert("RGBA"), TEMPLE.copy()
    half_hidden.paste((0, 0, 0, 0), (0, 0, 40, 60))
    on_white.paste("white", (0, 0, 40, 60))
    keyed = np.array(few.convert("RGB"))
    keyed[np.array(few) == 3] = 255
    for file, shown, error in (
        (saved(TEMPLE, "WEBP", lossless=True), TEMPLE, 0),
        (saved(TEMPLE.convert("CMYK"), "JPEG", quality=100), TEMPLE, 1),
        (saved(grey), grey.convert("RGB"), 0),
        (saved(Image.fromarray(np.array(grey).astype(np.uint16) * 257)), grey.convert("RGB"), 0),
        (saved(half_hidden), on_white, 0),
        (saved(few, "GIF", transparency=3), Image.fromarray(keyed), 0),
        (saved(few, "GIF", save_all=True, append_images=[grey]), few.convert("RGB"), 0),
    ):
        assert np.abs(pixels(server, file) - pixels(server, saved(shown))).mean() <= error


def declaring(width, height):
    """A small PNG whose header gives this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


BAD_FILES = {
    "pixels": declaring(60_000, 60_000),
    "50,000,000 pixels": declaring(8000, 8000),
    "on a side": declaring(1, 40_000_000),
    "incomplete": PNG[: len(PNG) // 2],
    "damaged": saved(TEMPLE, "JPEG")[:-500],
    "not a PNG": b"%PDF-1.7",
    "or GIF": saved(TEMPLE, "BMP"),
}


def test_bad_files_are_refused_under_a_cap_on_memory(seeing, tmp_path):
    with process_server(seeing("qwen3.5"), tmp_path / "log", "--kv-cache-size", "16MiB") as server:
        assert server.chat(messages=about(data_url(PNG))).status == 200
        process = psutil.Process(server.process.pid)
        process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + 2**27,) * 2)
        for cause, file in BAD_FILES.items():
            answer = server.chat(messages=about(data_url(PNG), data_url(file)))
            assert (answer.status, answer.error["code"]) == (400, "invalid_image")
            assert "Image 2" in answer.error["message"]
            assert cause in answer.error["message"]
        assert server.chat(messages=about(data_url(PNG))).status == 200


def test_the_limits_on_a_request(server):
    def refusal(*urls, **text):
        return server.chat(messages=about(*urls, **text)).error["message"]

    assert "at most 64 images" in refusal(*[data_url(PNG)] * 65)
    # The context is checked before a damaged file would be found out.
    assert "maximum context length" in refusal(*[data_url(BAD_FILES["incomplete"])] * 20)
    assert "over 20 MiB" in refusal(data_url(PNG + bytes(21 * 2**20)))
    assert "4 MiB, or 32 MiB with its images" in refusal(data_url(PNG), text="a " * 2**21)
    assert "must be in base64" in refusal("data:image/png,abc")
    assert "needs a URL" in refusal("")
    assert "200 times as long" in refusal(data_url(Image.new("L", (1, 300))))
    assert server.chat(messages=about(data_url(PNG + os.urandom(6 * 2**20)))).status == 200


@contextmanager
def website(redirect=None):
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            location = {"/away": redirect, "/near": "/picture"}.get(self.path)
            self.send_response(302 if location else 200 if self.path == "/picture" else 404)
            self.send_header("Location", location or "")
            self.end_headers()
            self.wfile.write(b"" if location else PNG)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{site.server_port}", paths
        finally:
            site.shutdown()


def test_only_listed_hosts_and_the_listed_folder_are_read(server, serve, seeing, tmp_path):
    (folder := tmp_path / "allowed").mkdir()
    for file in (folder / "a b.png", tmp_path / "outside.png"):
        file.write_bytes(PNG)
    (folder / "link.png").symlink_to(tmp_path / "outside.png")
    with website() as (other, strays), website(f"http://{other}/picture") as (host, visits):
        allowed = [f"http://{host}/picture", f"http://{host}/near", (folder / "a b.png").as_uri()]
        assert [server.chat(messages=about(url)).status for url in allowed] == [400] * 3
        assert not visits
        options = {"allowed_media_domains": host, "allowed_local_media_path": folder}
        listing = serve(seeing("qwen3.5"), **options)
        assert listing.chat(messages=about(data_url(PNG), *allowed)).status == 200
        assert len(set(seen(listing)[1])) == 1
        for url, cause in (
            (f"http://{other}/picture", "--allowed-media-domains"),
            (f"http://{host}/away", "--allowed-media-domains"),
            (f"http://{host}@{other}/picture", "plain http"),
            (f"http://{host}/absent", "404"),
            (f"file://{folder}/../outside.png", "--allowed-local-media-path"),
            ((folder / "link.png").as_uri(), "--allowed-local-media-path"),
            (folder.as_uri(), "not a file"),
        ):
            assert cause in listing.chat(messages=about(url)).error["message"]
        assert not strays


def test_images_count_in_admission_and_a_disconnect_drops_their_encoding(
    serve, seeing, monkeypatch
):
    server = serve(seeing("gemma3"))
    server.scheduler.budget.allowance = 0
    monkeypatch.setattr(admission, "MAX_HELD_BYTES", 100_000)
    server.gate.close()
    first = server.send("/v1/chat/completions", {"messages": about(data_url(PNG))})
    wait_until(lambda: server.gate.plans)
    while server.gate.plans[-1]:
        server.gate.step()
    refused = server.chat(messages=about(data_url(PNG)))
    assert (refused.status, refused.error["code"]) == (429, "memory")
    (sequence,), steps = server.scheduler.running, len(server.gate.plans)
    first.close()
    wait_until(lambda: server.model.engine._cancels)
    server.gate.open()
    wait_until(lambda: sequence.finish)
    assert len(server.gate.plans) == steps
    again = server.send("/v1/chat/completions", {"messages": about(data_url(PNG)), "max_tokens": 2})
    assert Answer(again).status == 200
