"""The decode speed that a device's memory and arithmetic allow."""

from dataclasses import replace

from headway.sizing.bounds import Resident, Sizing
from headway.web.lab.controls import Slider
from headway.web.lab.figures import curve, dots, figure, log_axis, upright
from headway.web.lab.models import (
    CONTEXTS,
    CPU_MEMORY,
    cautions,
    choose_model,
    model_controls,
    size_on,
)
from headway.web.lab.view import Headline, Json, Plot, Result, View
from headway.web.sheet import number

_BATCHES = [2**power for power in range(11)]


def _each_user(sizing: Sizing, users: int) -> float:
    return min(filter(None, (sizing.decode_ceiling(users), sizing.compute_ceiling(users))))


def _plot(title: str, reading: str, x: Json, points: dict[int, Sizing], chosen: int) -> Plot:
    places = sorted(points)
    each = [_each_user(points[at], points[at].wanted.users) for at in places]
    total = [speed * points[at].wanted.users for at, speed in zip(places, each, strict=True)]
    spilled = [i for i, at in enumerate(places) if not points[at].chosen.fits]
    data = [
        curve("all users", places, total, "--decode"),
        curve("each user", places, each, "--prefill"),
        dots(
            "does not fit",
            [places[i] for i in spilled],
            [total[i] for i in spilled],
            "--limit",
            "x",
        ),
    ]
    marks = [upright("chosen", chosen)]
    return Plot(title, ["bound"], reading, figure(data, x, log_axis("tokens/s"), 360, shapes=marks))


def draw(
    model: str,
    config: Json | None,
    weights: str,
    device: str,
    memory: int,
    batch: int,
    context: int,
) -> Result:
    wanted = Resident(choose_model(model, config, weights, device)[0], batch, context)
    sizing = size_on(device, wanted, memory, quantised=weights != "none")
    by_batch = {n: replace(sizing, wanted=wanted._replace(users=n)) for n in (*_BATCHES, batch)}
    by_context = {
        n: replace(sizing, wanted=wanted._replace(context=n)) for n in (*CONTEXTS, context)
    }
    each, takeover = _each_user(sizing, batch), sizing.compute_takes_over_at
    fit = "fits" if sizing.chosen.fits else f"only {sizing.chosen.max_users:,} fit in memory"
    return Result(
        [
            Headline("One user alone", number(_each_user(sizing, 1)), "tokens/s at most"),
            Headline(f"Each of {batch:,}", number(each), "tokens/s at most"),
            Headline("All together", number(each * batch), f"tokens/s at most; {fit}"),
            Headline(
                "Limited by bandwidth",
                f"up to {takeover:,}" if takeover else "always",
                "users; above that, by arithmetic" if takeover else "however many users there are",
            ),
            *cautions(wanted.spec),
        ],
        [
            _plot(
                "Against batch size",
                "Users share one reading of the weights, so the total climbs while each barely "
                "slows, until their caches or the arithmetic catch up.",
                log_axis("batch size", _BATCHES[::2]),
                by_batch,
                batch,
            ),
            _plot(
                "Against context",
                "Every step also reads each user's whole cache. The lines bend down where that "
                "outweighs the weights.",
                log_axis("context, tokens", CONTEXTS[::2]),
                by_context,
                context,
            ),
        ],
    )


VIEW = View(
    "Speed limit",
    "The decode speed limit",
    "To make one token, a device must read the weights and the cache from its memory. No server "
    "can beat that, whatever its kernels. The devices' figures are their makers'.",
    model_controls("Llama 3.1 8B", "rtx-4090")
    | {
        "memory": CPU_MEMORY,
        "batch": Slider("Batch size", 1, 1024, 16),
        "context": Slider("Context, tokens", CONTEXTS[0], CONTEXTS[-1], 2048),
    },
    draw,
)
