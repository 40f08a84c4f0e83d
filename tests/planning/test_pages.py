"""Each --html page in a real browser."""

import shutil

import pytest

from tests.planning.test_bench import SMALL, url
from tests.planning.test_plan import PLAN
from tests.support.browser import MARKUP, watched_page
from tests.support.commands import printed

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["size", "simulate", "bench", "sweep", "plan"])
def test_a_page_draws_its_charts_with_no_network(tmp_path, tiny, server, name):
    model, target = shutil.copytree(tiny, tmp_path / MARKUP), tmp_path / "page.html"
    command = {
        "size": ["size", model, "--hardware", "l4"],
        "simulate": ["simulate", "--profile", "l4", "--model", model, "--rate", 100],
        "bench": ["bench", url(server), *SMALL],
        "sweep": ["bench", url(server), *SMALL, "--sweep", "--ttft-budget-ms", 1000],
        "plan": PLAN,
    }[name]
    printed(*command, "--html", target)
    with watched_page(target.as_uri(), offline=True) as page:
        page.goto(target.as_uri())
        page.wait_for_selector(".chart .trace", state="attached")
        assert page.locator(".chart:has(.trace)").count() == page.locator(".chart").count()
        assert page.locator("table").count() == page.locator(".basis").count() > 0
        assert (MARKUP in page.inner_text("h1")) == (model in command)
