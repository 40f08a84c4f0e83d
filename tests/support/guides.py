"""Follows a page of the manual as its reader would: saves its files and runs its commands."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.support.servers import wait_until

ROOT = Path(__file__).parents[2]

_BLOCK = re.compile(r"(?P<lead>.*?)^```(?P<language>\w*)\n(?P<text>.*?)^```$", re.S | re.M)
# Commands that keep their terminal, and what each prints once it is ready.
_SERVERS = {"headway serve": "Serving on", "prometheus ": "Server is ready"}
_INSTALLS = ("npm install", "pip install")


class Reader:
    """It has an empty home folder. Only its installs see this machine's other variables."""

    def __init__(self, folder, patience):
        self.patience = patience
        self.home, self.folder = folder / "home", folder / "work"
        for each in (self.home, self.folder):
            each.mkdir()
        self.replacements, self.prefix, self.printed, self.servers = {}, [], {}, []
        self.variables = {
            "HOME": str(self.home),
            "PATH": f"{self.home}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
            "HF_HUB_OFFLINE": "1",
            "DO_NOT_TRACK": "1",
            "HEADWAY_CACHE_DIR": os.environ["HEADWAY_CACHE_DIR"],
        }

    def use_free_ports(self):
        for port in ("8000", "9090", "11434"):
            with socket.create_server(("127.0.0.1", 0)) as probe:
                self.replacements[port] = str(probe.getsockname()[1])
        self.variables["HEADWAY_PORT"] = self.replacements["8000"]

    def follow(self, page):
        for block in _BLOCK.finditer((ROOT / page).read_text()):
            lead, language, written = block.groups()
            text = self._replaced(written)
            if "Stop the server" in lead:
                self.stop_servers()
            if saved := re.search(r"[Ss]ave this as `(.+?)`", lead):
                path = self.folder / saved[1].replace("~", str(self.home))
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text)
            elif ready := next((v for k, v in _SERVERS.items() if written.startswith(k)), None):
                self._start(text, ready)
            elif language == "sh":
                self.printed[written] = self._run(text)
            else:
                assert language == "text", f"nothing runs this block: {written}"

    def output(self, part):
        """Of the one block of commands that holds this text."""
        (found,) = (printed for written, printed in self.printed.items() if part in written)
        return found

    def stop_servers(self):
        for process, _ in self.servers:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _replaced(self, text):
        for old, new in self.replacements.items():
            text = re.sub(rf"(?<!\w){re.escape(old)}(?!\w)", str(new), text)
        return text

    def _shell(self, text, **streams):
        prefix, variables = self.prefix, self.variables
        if text.startswith(_INSTALLS):
            prefix, variables = [], os.environ | {"npm_config_prefix": str(self.home)}
            variables |= {"PATH": self.variables["PATH"]}
        command = [*prefix, "bash", "-eo", "pipefail", "-c", text]
        streams |= {"stdin": subprocess.DEVNULL, "text": True, "start_new_session": True}
        return subprocess.Popen(command, cwd=self.folder, env=variables, **streams)

    def _run(self, text):
        process = self._shell(text, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        try:
            printed = process.communicate(timeout=self.patience)[0]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        print(text, printed)
        assert process.returncode == 0, f"{text}{printed}"
        return printed

    def _start(self, text, ready):
        log = self.home.parent / f"server-{len(self.servers)}.log"
        with log.open("w") as stream:
            process = self._shell(text, stdout=stream, stderr=stream)
        self.servers.append((process, log))
        wait_until(lambda: ready in log.read_text() or process.poll() is not None, pause=0.1)
        assert process.poll() is None, log.read_text()


@contextmanager
def only_loopback():
    """Gives the words that run a command in a network namespace with no other interface."""
    hold = ["unshare", "-rn", "sh", "-c", "ip link set lo up && echo ready && cat"]
    with subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this system does not allow network namespaces")
        yield ["nsenter", "-t", str(holder.pid), "-U", "-n", "--preserve-credentials"]
