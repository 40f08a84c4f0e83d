"""Routine changes to a server that is under load, up to replacing its process."""

import http.client
import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

from headway.server.handover import Handover
from headway.workloads.traces import read_trace
from tests.support.commands import refusal
from tests.support.servers import PATIENCE, process_server, wait_until


class Load:
    """Clients that never retry. Half keep their connections open, and half make new ones."""

    def __init__(self, port, key):
        self.key, self.answered = key, []
        self._port, self._stopping = port, threading.Event()

    @contextmanager
    def running(self):
        with ThreadPoolExecutor() as pool:
            self._clients = [pool.submit(self._send, n % 2, n > 1) for n in range(4)]
            try:
                yield
            finally:
                self._stopping.set()
        for client in self._clients:
            client.result()

    def wait(self, condition=lambda: True):
        """Until the condition holds, and every client has had time to finish a request since."""

        def holds(condition):
            return condition() or any(client.done() for client in self._clients)

        wait_until(lambda: holds(condition), pause=0.05)
        since = len(self.answered)
        wait_until(lambda: holds(lambda: len(self.answered) > since + 20))

    def _send(self, reconnects, streams):
        body = json.dumps({"prompt": "a", "max_tokens": 30, "ignore_eos": True, "stream": streams})
        with closing(http.client.HTTPConnection("127.0.0.1", self._port, PATIENCE)) as connection:
            while not self._stopping.wait(0.01):
                connection.request("POST", "/v1/completions", body, {"x-api-key": self.key})
                answer = connection.getresponse()
                text = answer.read().decode()
                assert answer.status == 200
                assert text.count("data: {") == 30 if streams else '"length"' in text
                self.answered.append(answer.headers["x-request-id"])
                if reconnects:
                    connection.close()


def test_rotating_a_key_and_the_trace_and_replacing_the_process_lose_nothing(tiny, tmp_path):
    keys, trace, rotated = (tmp_path / name for name in ("keys", "trace", "trace.1"))
    old_log, new_log = tmp_path / "old.log", tmp_path / "new.log"
    flags = ["--api-keys", keys, "--trace", trace, "--handover-socket", tmp_path / "socket"]

    def set_keys(listed):
        reloads = old_log.read_text().count("Reloaded")
        keys.write_text(f"keys: [{{name: staff, key: {listed}}}]")
        load.wait(lambda: old_log.read_text().count("Reloaded") > reloads)

    keys.write_text("keys: [{name: staff, key: OLD}]")
    with process_server(tiny, old_log, *flags) as old:
        load = Load(old.port, "OLD")
        assert "listens on" in refusal("serve", tiny, *flags, "--port", old.port ^ 1)
        assert "No such" in refusal("serve", tiny, *flags, "--port", 0, "--trace", "/absent/trace")
        with ExitStack() as stack:
            with load.running():
                set_keys("[OLD, NEW]")
                load.key = "NEW"
                set_keys("NEW")
                assert old.complete("OLD").status == 401
                trace.rename(rotated)
                load.wait()
                new = stack.enter_context(process_server(tiny, new_log, *flags))
                load.wait(lambda: old.process.poll() is not None)
            assert (new.port, old.process.poll()) == (old.port, 0)
            new.process.terminate()
            assert new.process.wait(PATIENCE) == 0

    logs = old_log.read_text(), new_log.read_text()
    assert logs[0].count("stopped before it was ready") == 2
    assert f"Process {new.process.pid} has taken over the port. Draining" in logs[0]
    served = [re.findall(r"request id=(\S+) key=staff .* status=200", log) for log in logs]
    assert all(served)
    assert sorted(served[0] + served[1]) == sorted(load.answered)
    assert len(read_trace(rotated)) + len(read_trace(trace)) == len(load.answered)


def test_a_socket_that_a_dead_server_left_is_reused_and_another_file_is_not(tiny, tmp_path):
    path = tmp_path / "socket"
    with socket.socket(socket.AF_UNIX) as left:
        left.bind(str(path))
    with closing(Handover(path)) as handover:
        assert handover.inherit() is None
        assert path.stat().st_mode & 0o777 == 0o600
    (tmp_path / "notes").write_text("mine")
    assert "not this user's socket" in refusal(
        "serve", tiny, "--handover-socket", tmp_path / "notes"
    )
    assert (tmp_path / "notes").read_text() == "mine"
