"""Finds out whether a grammar is affordable, by compiling it in a process that can be killed.

The compiler cannot be interrupted, and a short grammar can cost it minutes. One that passes is then
compiled in the server itself, in a time that is now known to be short.
"""

import json
import os
import selectors
import subprocess
import sys
from contextlib import suppress
from typing import Any

import psutil

from headway.core.cancellation import checkpoint
from headway.core.errors import HeadwayError, InvalidRequest
from headway.text.grammars.grammar import Grammar

MAX_COMPILE_SECONDS = 1.0
MAX_COMPILE_BYTES = 48 * 2**20

_POLL_SECONDS = 0.01
# A process that has grown by more is replaced, which gives the memory back.
_KEPT_GROWTH_BYTES = 8 * 2**20


class _TooCostly(Exception):
    pass


class _Process:
    def __init__(self) -> None:
        command = [sys.executable, "-P", "-m", "headway.text.grammars.process"]
        self._process = psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not self._process.stdout.readline():
            self.close()
            raise HeadwayError("The grammar compiler did not start.")
        self._memory_at_start = self._process.memory_info().rss

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    @property
    def growth(self) -> int:
        return int(self._process.memory_info().rss - self._memory_at_start)

    def ask(self, source: str) -> Any:
        process, answer = self._process, bytearray()
        started = counted = self._seconds()
        process.stdin.write(json.dumps(source).encode() + b"\n")
        process.stdin.flush()
        with selectors.DefaultSelector() as selector:
            selector.register(process.stdout, selectors.EVENT_READ)
            while not answer.endswith(b"\n"):
                if selector.select(_POLL_SECONDS):
                    if not (part := os.read(process.stdout.fileno(), 2**20)):
                        raise _TooCostly("the compiler failed on it")
                    answer += part
                    continue
                seconds = self._seconds()
                checkpoint(seconds - counted)
                counted = seconds
                if seconds - started > MAX_COMPILE_SECONDS:
                    raise _TooCostly(f"compiling it took over {MAX_COMPILE_SECONDS:g} s")
                if self.growth > MAX_COMPILE_BYTES:
                    raise _TooCostly(f"compiling it took over {MAX_COMPILE_BYTES // 2**20} MiB")
        return json.loads(answer)

    def close(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._process.kill()
        self._process.communicate()

    def _seconds(self) -> float:
        times = self._process.cpu_times()
        return float(times.user + times.system)


class GrammarChecker:
    """Any thread may use it. Processes are started when they are first needed."""

    def __init__(self) -> None:
        self._idle: list[_Process] = []

    def check(self, grammar: Grammar) -> Grammar:
        """Gives the grammar in the form that llguidance compiles."""
        process, reusable = self._take(), False
        try:
            answer = process.ask(grammar.source)
            reusable = process.growth < _KEPT_GROWTH_BYTES
        except _TooCostly as cost:
            message = f"{grammar.param} cannot be enforced: it is too complex, since {cost}."
            raise InvalidRequest(message, grammar.param) from None
        finally:
            if reusable:
                self._idle.append(process)
            else:
                process.close()
        if "error" in answer:
            raise InvalidRequest(
                f"{grammar.param} is wrong", grammar.param, quoting=answer["error"]
            )
        return grammar._replace(source=answer["source"])

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _take(self) -> _Process:
        with suppress(IndexError):
            while not (process := self._idle.pop()).is_alive:
                process.close()
            return process
        return _Process()
