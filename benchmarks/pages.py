"""What the open dashboard costs a server, how soon the lab redraws, and how both look."""

import argparse
import shutil
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from playwright.sync_api import Page, sync_playwright

from benchmarks import servers
from benchmarks.footprint import INT8, rate
from benchmarks.report import publish, table
from headway.loadtest.client import Endpoint, load_test
from headway.web.lab.catalogue import VIEWS
from headway.workloads.options import WorkloadOptions, make_workload

Rows = Iterator[tuple[str, str]]
SCREENS = {"desktop": {"width": 1360, "height": 900}, "phone": {"width": 390, "height": 800}}
IDLE = "#result[aria-busy=false]"


def photograph(page: Page, folder: Path, name: str) -> None:
    for screen, size in SCREENS.items():
        page.set_viewport_size(size)
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            page.wait_for_timeout(700)
            page.screenshot(path=folder / f"{name}-{screen}-{scheme}.png", full_page=True)
    page.set_viewport_size(SCREENS["desktop"])


def lab(page: Page, server: servers.Server, args: argparse.Namespace) -> Rows:
    for name, view in VIEWS.items():
        page.goto(f"{server.url}/lab#view={name}")
        page.get_by_text(view.title, exact=True).wait_for()
        page.wait_for_selector(IDLE)
        if args.screenshots:
            photograph(page, args.screenshots, name)
        times = []
        for slider in page.locator("[type=range]:visible").all():
            for key in ("ArrowLeft", "ArrowRight"):
                started = time.perf_counter()
                slider.press(key)
                page.wait_for_function(f"() => document.querySelector('{IDLE}')")
                times.append(1000 * (time.perf_counter() - started))
        yield (
            f"lab, {view.tab}: a redraw",
            f"{statistics.median(times):.0f} ms; worst {max(times):.0f}",
        )


def dashboard(page: Page, server: servers.Server, args: argparse.Namespace) -> Rows:
    def cpu_seconds(processes: list[psutil.Process]) -> float:
        return sum(sum(each.cpu_times()[:2]) for each in processes)

    def throughput(url: str) -> float:
        page.goto(url)
        page.wait_for_timeout(500)
        return pool.submit(rate, server, "decode32").result()

    with ThreadPoolExecutor() as pool:
        ratios = [throughput(server.url) / throughput("about:blank") for _ in range(args.rounds)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        yield "`decode32`, dashboard open ÷ closed", f"{statistics.median(ratios):.3f} ({spread})"

    # The history is full now, and the engine idle, so all CPU time is the dashboard's.
    page.goto(server.url)
    page.wait_for_timeout(1000)
    browser = [each for each in psutil.Process().children(True) if "chrom" in each.name()]
    groups = {"server": [psutil.Process(server.pid)], "browser": browser}
    before = {name: cpu_seconds(group) for name, group in groups.items()}
    time.sleep(20)
    for name, group in groups.items():
        share = (cpu_seconds(group) - before[name]) / 20
        yield f"the {name}'s CPU time for the dashboard", f"{share:.1%} of one core"


def photograph_under_load(page: Page, file: Path) -> None:
    """Four tenants send chats at about half of the rate that would saturate the server."""
    with servers.headway(servers.MODEL, *INT8) as server, ThreadPoolExecutor() as pool:
        offered = pool.submit(rate, server, "decode32").result() / 380
    habits = {"tenants": 4, "cancel_fraction": 0.05, "shared_prefix": 96, "burstiness": 0.7}
    shape = WorkloadOptions(rate=offered, requests=round(150 * offered), **habits)
    limits = ["--kv-cache-size", "256MiB", "--max-num-seqs", 16]
    budgets = ["--itl-budget-ms", 250, "--ttft-budget-ms", 4000]
    with servers.headway(servers.MODEL, *INT8, *limits, *budgets, speculation=True) as server:
        load = Endpoint(server.url), make_workload(shape), lambda: None, 130
        (sending := threading.Thread(target=load_test, args=load)).start()
        # The server keeps the history, and an open browser would compete for its cores.
        time.sleep(112)
        page.goto(server.url)
        page.fill("#message", "In two sentences, why do ships float?")
        page.click("#send")
        page.wait_for_timeout(10_000)
        page.screenshot(path=file)
        sending.join()


def main() -> None:
    parts = {part.__name__: part for part in (lab, dashboard)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--screenshots", type=Path, help="a folder for those of the lab")
    parser.add_argument("--picture", type=Path, help="a PNG file for the dashboard under load")
    parser.add_argument("--page", type=Path)
    args = parser.parse_args()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport=SCREENS["desktop"])
        page.on("pageerror", lambda error: print(error, file=sys.stderr))
        if args.only:
            with servers.headway(servers.MODEL, *INT8) as server:
                rows = [row for name in args.only for row in parts[name](page, server, args)]
            publish(args.page, "pages", table(["", "measured"], rows))
        if args.picture:
            photograph_under_load(page, args.picture)


if __name__ == "__main__":
    main()
