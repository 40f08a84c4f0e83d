"""Runs a command in this process, which spares each test the start-up."""

import pytest
from typer.testing import CliRunner

from headway.cli.main import app
from headway.core.errors import HeadwayError
from tests.support.servers import strict_json


def printed(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def as_json(*arguments):
    return strict_json(printed(*arguments, "--json"))


def refusal(*arguments):
    with pytest.raises(HeadwayError) as error:
        printed(*arguments)
    return str(error.value)


def write_trace(folder, rows):
    """Rows of arrival, prompt and reply."""
    lines = ["arrived_at,num_prefill_tokens,num_decode_tokens"]
    (folder / "trace.csv").write_text("\n".join(lines + [",".join(map(str, r)) for r in rows]))
    return folder / "trace.csv"
