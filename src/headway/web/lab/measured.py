"""The measurements that ship with the lab. `benchmarks/experiments.py` writes them."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from headway.config.options import Options
from headway.core.errors import OptionError
from headway.core.files import read_json_object
from headway.simulator.machine import Machine, from_profile
from headway.simulator.profile import check_profile
from headway.web.lab.figures import axis, bars, figure
from headway.web.lab.view import Json, Plot


@cache
def shipped(name: str) -> Json:
    return read_json_object(Path(__file__).with_name("data") / f"{name}.json", OptionError)


@cache
def calibrated_machine() -> Machine:
    return from_profile(check_profile(shipped("profile"), "the lab's profile"), Options())


def steady_machine() -> Machine:
    """Without the measured noise, which would hide what a view is about."""
    return replace(calibrated_machine(), noise=(), longer_noise=())


def experiment(name: str, title: str, reading: str) -> Plot:
    cases = shipped(name)["cases"]
    labels = [case["label"].replace("; ", "<br>") for case in cases]
    data = [
        bars(basis, labels, [case[basis] for case in cases], colour)
        for basis, colour in (("measured", "--done"), ("simulated", "--decode"))
    ]
    rows = axis("", autorange="reversed", showgrid=False, ticklabelstandoff=6)
    return Plot(
        title,
        ["measured", "simulated"],
        f"{reading} The real engine ran on {shipped(name)['machine']}; the sliders do not apply.",
        figure(data, axis("tokens a second, all users"), rows, max(270, 60 + 36 * len(cases))),
    )
