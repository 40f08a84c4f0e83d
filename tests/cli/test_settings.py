"""A server's flags from its config file and the environment."""

import inspect
import os
import re
from pathlib import Path
from typing import get_args, get_type_hints

import pytest
import typer

from headway.cli import serve
from headway.cli.main import app
from headway.core.errors import OptionError
from tests.support.commands import refusal


@pytest.fixture
def settled(monkeypatch):
    """Runs `serve` up to the point where it has all its flags, and gives those."""
    found = {}

    def stop(*_):
        found.update(inspect.currentframe().f_back.f_locals["context"].params)
        raise OptionError("settled")

    def run(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(serve, "wanted_models", stop)
            assert refusal("serve", *arguments) == "settled"
        return dict(found)

    return run


def test_every_flag_can_come_from_the_file_or_the_environment(settled, tmp_path, monkeypatch):
    file, keys = tmp_path / "config.yaml", tmp_path / "keys.yaml"
    keys.write_text("keys: [{name: a, key: b}]")
    special = {"api_keys": keys, "allowed_origins": "*", "kv_cache_size": "1GiB", "block_size": 32}
    special |= {"weight_cache_size": "1GiB"}
    # The TLS flags are valid only together, and a draft model only with speculation.
    flags = [
        flag
        for flag in typer.main.get_command(app).commands["serve"].params
        if flag.name not in ("models", "config", "speculation") and "ssl" not in flag.name
    ]
    assert len(flags) > 35
    usual, types, typed, texts = settled("M"), get_type_hints(serve.serve), [], {}
    for flag in flags:
        if flag.is_flag:
            typed += flag.secondary_opts if usual[flag.name] else flag.opts
            texts[flag.name] = str(not usual[flag.name]).lower()
            continue
        kinds = get_args(types[flag.name])
        choices = [each for each in kinds if isinstance(each, str) and each != usual[flag.name]]
        made_up = tmp_path / "a" if Path in kinds else 300
        texts[flag.name] = str(special.get(flag.name, choices[0] if choices else made_up))
        typed += [flag.opts[0], texts[flag.name]]
    expected = settled("M", *typed)
    assert all(expected[name] != usual[name] for name in texts)

    file.write_text("".join(f"{n.replace('_', '-')}: '{text}'\n" for n, text in texts.items()))
    assert settled("M", "--config", file) | {"config": None} == expected
    for name, text in texts.items():
        monkeypatch.setenv(f"HEADWAY_{name.upper()}", text)
    assert settled("M") == expected


def test_a_flag_beats_a_variable_which_beats_the_file(settled, tmp_path, monkeypatch, caplog):
    (tmp_path / "config").write_text("port: 1\nthreads: 1\nmax_queue: 1\ntrace: here.jsonl\n")
    variables = {"CONFIG": tmp_path / "config", "THREADS": 2, "MAX_QUEUE": 2, "MAX_NUM_SEQ": 2}
    for name, value in (variables | {"PORT": "tcp://127.0.0.1:80", "MODEL": "A, B"}).items():
        monkeypatch.setenv(f"HEADWAY_{name}", str(value))
    flags = settled("--max-queue", 3)
    assert [flags[name] for name in ("port", "threads", "max_queue")] == [1, 2, 3]
    assert (list(flags["models"]), str(flags["trace"])) == (["A", "B"], f"{tmp_path}/here.jsonl")
    assert "did you mean HEADWAY_MAX_NUM_SEQS" in caplog.text


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("max-num-seq: 4", "max.num.seqs"),
        ("port: many", "config: port: .*integer"),
        ("port: [1, 2]", "config: port: expected one value"),
        ("version: 2", "version"),
        ("api-key:", "api-key is empty"),
        ("- port", "top level"),
    ],
)
def test_a_wrong_file_is_refused_with_the_place(tmp_path, text, named):
    (tmp_path / "config").write_text(text)
    assert re.search(named, refusal("serve", "M", "--config", tmp_path / "config"))


def test_paths_follow_the_files_own_links_and_a_pipe_is_read_once(settled, tmp_path):
    (release := tmp_path / "release").mkdir()
    (release / "ggufs").mkdir()
    (release / "config").write_text("trace: t\ndraft-model: ggufs:Q8_0\n")
    (current := tmp_path / "current").symlink_to(release)
    flags = settled("M", "--config", current / "config")
    assert (Path(flags["trace"]), flags["draft_model"]) == (current / "t", f"{current}/ggufs:Q8_0")
    reading, writing = os.pipe()
    os.write(writing, f"port: 0\nmodels: [{{model: {release}}}]".encode())
    os.close(writing)
    assert "config.json" in refusal("serve", "--config", f"/dev/fd/{reading}")
    os.close(reading)


def test_a_wrong_variable_is_named(monkeypatch):
    monkeypatch.setenv("HEADWAY_QUANTIZATION", "int3")
    assert "HEADWAY_QUANTIZATION" in refusal("serve", "M")
