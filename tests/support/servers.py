"""Real servers on loopback: in a thread, where a test can hold the engine, or in a process."""

import http.client
import json
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import cached_property, partial

import anthropic
import openai
from prometheus_client.parser import text_string_to_metric_families

from headway.config.options import Options
from headway.loader.load import load_model
from headway.loader.together import Models, Wanted, load_together
from headway.server import listener
from headway.server.keys import Keys
from headway.web.site import create_local_site

PATIENCE = 180


def wait_until(condition, pause=0.002, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)
    return value


class Answer:
    def __init__(self, connection):
        response = connection.getresponse()
        self.status, self.headers = response.status, response.headers
        self.text = response.read().decode()
        connection.close()

    @property
    def json(self):
        return strict_json(self.text)

    @property
    def error(self):
        return self.json["error"]

    @property
    def events(self):
        *events, last, empty = self.text.split("\n\n")
        assert (last, empty) == ("data: [DONE]", "")
        return [strict_json(event.removeprefix("data: ")) for event in events]


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


class Client:
    def __init__(self, port):
        self.port = port

    @cached_property
    def openai(self):
        """Made on first use, since loading its certificates takes as long as a tiny model."""
        url = f"http://127.0.0.1:{self.port}/v1"
        return openai.OpenAI(base_url=url, api_key="unused", max_retries=0)

    def anthropic(self, key="unused"):
        url = f"http://127.0.0.1:{self.port}"
        return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0)

    def send(self, path, body=None, key=None, headers=(), method=None):
        """Returns the open connection without waiting for an answer."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        payload = body if body is None or isinstance(body, bytes) else json.dumps(body)
        headers = dict(headers) | ({"Authorization": f"Bearer {key}"} if key else {})
        connection.request(method or ("GET" if body is None else "POST"), path, payload, headers)
        return connection

    def ask(self, path, body=None, key=None, **options):
        return Answer(self.send(path, body, key, **options))

    def start(self, key=None, **fields):
        body = {"prompt": "the keys", "ignore_eos": True, "seed": 0, **fields}
        return self.send("/v1/completions", body, key)

    def complete(self, key=None, **fields):
        return Answer(self.start(key, **fields))

    def chat(self, key=None, **fields):
        body = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 8, "seed": 0}
        return self.ask("/v1/chat/completions", body | fields, key)

    def embed(self, given, **fields):
        return self.ask("/v1/embeddings", {"input": given, **fields})

    def samples(self, key=None):
        families = text_string_to_metric_families(self.ask("/metrics", key=key).text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, key=None, **labels):
        found = [
            sample.value
            for sample in self.samples(key)
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        assert found, f"there is no {name} with {labels}"
        return sum(found)


class Gate:
    """Wraps the real executor, so that a test decides when each step may end."""

    def __init__(self, engine):
        self._engine = engine
        self._executor = engine.executor
        self._permits = None
        self.plans = []
        self.fault = None
        self.script = []

    def run(self, step):
        permits = self._permits
        sequences = [sequence for sequence, _, _ in self._engine.current_step.plan]
        self.plans.append(sequences)
        if permits:
            permits.acquire(timeout=PATIENCE)
        if self.fault:
            raise self.fault
        outputs = self._executor.run(step)
        if self.script and outputs:
            ahead = self.script[sequences[0].reply_length :] + self.script[-1:] * len(outputs)
            return [each._replace(token=token) for each, token in zip(outputs, ahead, strict=False)]
        return outputs

    def close(self):
        self._permits = threading.Semaphore(0)

    def open(self):
        permits, self._permits = self._permits, None
        if permits:
            permits.release(2)

    def step(self):
        """Ends the held step, and waits until the next is held."""
        begun = len(self.plans)
        self._permits.release()
        wait_until(lambda: len(self.plans) > begun)


class ThreadServer(Client):
    def __init__(self, port, model):
        super().__init__(port)
        self.model, self.scheduler = model, model.engine.scheduler
        self.gate = model.engine.executor = Gate(model.engine)

    def will_say(self, text):
        """Decides a lone request's reply, for text that no model at hand would write."""
        self.gate.script = [
            *self.model.tokenizer.encode(text, False),
            min(self.model.defaults.end_ids),
        ]

    def hold(self, key=None, **fields):
        """Starts a request, and waits until the engine has it."""
        live, begun = self.scheduler.live, len(self.gate.plans)
        connection = self.start(key, **fields)
        wait_until(lambda: self.scheduler.live > live and (live or len(self.gate.plans) > begun))
        return connection


@contextmanager
def _in_thread(models, make_client, keys=None, origins=()):
    server = listener.Server(create_local_site(models, keys or Keys(), origins))
    with listener.bind("127.0.0.1", 0) as socket:
        client = make_client(socket.getsockname()[1])
        thread = threading.Thread(target=server.run, args=([socket],), daemon=True)
        thread.start()
        wait_until(lambda: server.started)
        try:
            yield client
        finally:
            if "openai" in vars(client):
                client.openai.close()
            server.should_exit = True
            thread.join(PATIENCE)


@contextmanager
def thread_server(folder, keys=None, name="test", origins=(), **options):
    model = load_model(str(folder), Options(**{"kv_cache_size": "16MiB", **options}))
    models = Models.alone(name, model)
    with _in_thread(models, partial(ThreadServer, model=model), keys, origins) as client:
        try:
            yield client
        finally:
            client.gate.open()


@contextmanager
def shared_server(folders, max_memory=None, **options):
    """Several models, by name, in one process."""
    wanted = [Wanted(name, str(folder)) for name, folder in folders.items()]
    models = load_together(wanted, Options(**options), max_memory)
    with _in_thread(models, Client) as client:
        client.models = models
        yield client


HEADWAY = (sys.executable, "-m", "headway")


def run_headway(*arguments, **options):
    command = [*HEADWAY, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


@contextmanager
def process_server(model, log, *flags, command=HEADWAY, **options):
    """With no model, it starts the lab."""
    with log.open("w") as stream:
        arguments = [*command, *(["serve", model] if model else ["lab"]), "--port", "0", *flags]
        process = subprocess.Popen(list(map(str, arguments)), stderr=stream, **options)

    def port():
        assert process.poll() is None, log.read_text()
        return re.search(r"Serving on https?://127.0.0.1:(\d+)", log.read_text())

    try:
        client = Client(int(wait_until(port)[1]))
        client.process = process
        yield client
    finally:
        process.kill()
        process.wait()
