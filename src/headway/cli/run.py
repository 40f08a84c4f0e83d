"""`headway run`."""

import asyncio
import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from headway.cli.flags import ModelArgument, ServedName, flags_for
from headway.cli.output import check_writable
from headway.config.options import Options
from headway.core.errors import OptionError
from headway.core.files import numbered_lines, read_text
from headway.loader.load import load_any_model, progress_bar

logger = logging.getLogger(__name__)


@flags_for("options", "Admission")
def run(
    model: ModelArgument,
    *,
    options: Options,
    source: Annotated[Path, typer.Option("-i", "--input-file", help="One request a line.")],
    target: Annotated[Path, typer.Option("-o", "--output-file", help="One row a request.")],
    served_model_name: ServedName = None,
) -> None:
    """Answer a JSON Lines file of requests in OpenAI's batch format."""
    from headway.server.batch import answer_lines

    lines = numbered_lines(read_text(source, OptionError))
    if not lines:
        raise OptionError(f"{source} holds no requests")
    check_writable(target, source)

    loaded = load_any_model(model, replace(options, max_queue=2**30))
    errors: list[str] = []
    try:
        with target.open("w", encoding="utf-8", buffering=1) as out, progress_bar() as bar:
            task = bar.add_task("Answering", total=len(lines))

            def write(row: dict[str, Any]) -> None:
                out.write(json.dumps(row) + "\n")
                errors.extend([row["error"]["message"]] if row["error"] else [])
                bar.advance(task)

            asyncio.run(answer_lines(loaded, served_model_name or model, lines, write))
    except OSError as error:
        raise OptionError(f"cannot write {target}: {error.strerror}") from error
    if len(errors) == len(lines):
        raise OptionError(f"no request in {source} succeeded. {errors[0]}")
    logger.info("Wrote %s: %d answered, %d failed", target, len(lines) - len(errors), len(errors))
    if errors:
        logger.warning("The first failure: %s", errors[0])
