"""The manual against the code: its links, flags and metrics."""

import re
from pathlib import Path

import pytest
import typer

from headway.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)
COMMANDS = {
    name: {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
    for name, command in typer.main.get_command(app).commands.items()
}


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.S | re.M)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_each_link_leads_somewhere_and_each_command_has_its_flags(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    text = page.read_text().replace("\\\n", " ")
    for command, rest in re.findall(r"(?:^|[`/])headway ([a-z]+)([^`|\n]*)", text, re.M):
        assert set(re.findall(r"--[a-z-]+", rest)) <= COMMANDS[command], command + rest


def test_each_flag_of_a_server_is_in_the_manual():
    negated = {flag.replace("--no-", "--") for flag in re.findall(r"--[a-z-]+", MANUAL)}
    flags = {flag.replace("--no-", "--") for flag in COMMANDS["serve"] if flag.startswith("--")}
    assert flags <= negated


def test_the_manual_lists_exactly_the_metrics_that_there_are(application):
    listed = set(re.findall(r"`((?:vllm|headway):\w+)`", (ROOT / "docs/operations.md").read_text()))
    types = re.findall(r"^# TYPE ((?:vllm|headway):\w+)", application.ask("/metrics").text, re.M)
    assert {name for name in types if not name.endswith("_created")} == listed
