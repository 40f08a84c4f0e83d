"""Starts `headway serve` on loopback, for as long as it is being measured."""

import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headway.config.options import Options
from headway.core.errors import OptionError
from headway.core.options import VARIABLE_PREFIX, as_flags
from headway.loadtest.client import Endpoint
from headway.weights.source import find_model

_NOT_FLAGS = ("AFFINITY", "CACHE_DIR", "ISA", "SKIP_CHECK")


def _without_settings() -> dict[str, str]:
    """Those of the user's own server would change what is measured, or replace that server."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(VARIABLE_PREFIX) or name.removeprefix(VARIABLE_PREFIX) in _NOT_FLAGS
    }


@contextmanager
def launch(model: str, options: Options) -> Iterator[Endpoint]:
    find_model(model, options.revision)  # Any download shows its progress here.
    key = secrets.token_hex()
    command = [sys.executable, "-m", "headway", "serve", model, "--port", "0", *as_flags(options)]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with log.open("w") as stream:
            environment = _without_settings() | {"HEADWAY_API_KEY": key}
            process = subprocess.Popen(command, stderr=stream, env=environment)
        try:
            while not (serving := re.search(r"Serving on (http\S+)\n", log.read_text())):
                if process.poll() is not None:
                    *_, reason = f"exit status {process.returncode}", *log.read_text().splitlines()
                    raise OptionError(f"the server did not start: {reason.removeprefix('error: ')}")
                time.sleep(0.05)
            yield Endpoint(serving[1], api_key=key)
        finally:
            process.kill()
            process.wait()
