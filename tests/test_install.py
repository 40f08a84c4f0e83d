"""Installed outside the checkout, as users install it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.checkpoints import SMOL
from tests.support.servers import process_server

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.slow
def test_a_wheel_built_from_git_serves_in_a_small_environment_without_torch(tmp_path):
    copy = tmp_path / "source"
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "test"]):
        run("git", *arguments, cwd=copy)
    build = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path]
    run(*build, f"git+{copy.as_uri()}")
    (package,) = tmp_path.glob("headway-*.whl")
    shutil.rmtree(copy)

    environment = tmp_path / "environment"
    run(sys.executable, "-m", "venv", environment)
    run(environment / "bin/pip", "install", "-q", package)
    installed = run(environment / "bin/pip", "list").lower().split()
    assert not {"torch", "transformers"} & set(installed)
    assert 1024 * int(run("du", "-sk", environment).split()[0]) < 350e6
    command = [environment / "bin/headway"]
    with process_server(SMOL, tmp_path / "log", command=command, cwd=tmp_path) as server:
        (choice,) = server.complete(prompt="1, 2, 3,", temperature=0, max_tokens=3).json["choices"]
        assert choice["text"] == " 4,"
        assert [server.ask(path).status for path in ("/", "/static/lab.js")] == [200, 200]
        assert server.ask("/lab/batching", {}).json["plots"]
