"""The system's Chromium, watched for errors and for what it fetches."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

MARKUP = "<img src=x onerror=alert(1)>&amp;[bold]"


@contextmanager
def watched_page(origin, **settings):
    """Fails on leaving if the console had an error, or anything came from beyond `origin`."""
    with sync_playwright() as playwright:
        chromium = shutil.which("chromium") or shutil.which("google-chrome")
        page = playwright.chromium.launch(executable_path=chromium).new_page(**settings)
        page.problems, fetched = [], []
        page.on("pageerror", lambda error: page.problems.append(error))
        page.on("console", lambda line: line.type == "error" and page.problems.append(line.text))
        page.on("request", lambda request: fetched.append(request.url))
        yield page
        assert page.problems == []
        assert [url for url in fetched if not url.startswith(origin)] == []
