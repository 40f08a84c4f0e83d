"""What a view is, and what it returns."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from headway.web.lab.controls import Control

Json = dict[str, Any]
Basis = Literal["measured", "simulated", "bound"]


class Headline(NamedTuple):
    label: str
    value: str
    note: str


class Plot(NamedTuple):
    title: str
    tags: list[Basis]
    reading: str
    """How to read it."""
    figure: Json
    wide: bool = False


class Result(NamedTuple):
    headlines: list[Headline]
    plots: list[Plot]


class View(NamedTuple):
    tab: str
    title: str
    summary: str
    controls: dict[str, Control]
    draw: Callable[..., Result]
    """Takes each control's value by its name."""
