"""The fleet as the dashboard shows it: one replica in full, and a line about each."""

import asyncio
import time
from collections.abc import Mapping
from typing import Any

from headway.fleet.roster import Roster
from headway.server.bodies import Catalogue
from headway.web.dashboard.refusals import RecentRefusals
from headway.web.dashboard.snapshot import chat_box, no_snapshot, refusal_shares
from headway.web.dashboard.timeline import with_refusals

Json = dict[str, Any]

# Less than the page waits, so that one silent replica does not pass for a silent fleet.
_PATIENCE_SECONDS = 2.0


class FleetView:
    def __init__(
        self, rosters: Mapping[str, Roster], models: Catalogue, refusals: Mapping[str, int]
    ) -> None:
        self._rosters, self._models = rosters, models
        self._refusals = refusals
        self.refused = RecentRefusals()
        """Requests that the front refused itself."""

    async def __call__(self, chosen: str, /) -> Json:
        up = {model: sorted(roster.router.replicas) for model, roster in self._rosters.items()}
        models = {replica: model for model, replicas in up.items() for replica in replicas}
        shown = chosen if chosen in models else next(iter(models), "")
        answers = await self._ask(shown)

        rows: list[Json] = []
        warnings = []
        if chosen and shown and chosen != shown:
            warnings.append(f"The replica that you chose has left, so this is {shown}.")
        for model, replicas in up.items():
            if not replicas:
                rows.append({"model": model, "trouble": "No replica is up."})
                warnings.append(f"No replica is up for {model}.")
            for replica in replicas:
                silent = {"model": model, "replica": replica, "trouble": "It does not answer."}
                row = answers[replica]["summary"] if replica in answers else silent
                rows.append(row | {"shown": replica == shown})
                if row["trouble"] and replica != shown:
                    warnings.append(f"Replica {replica}: {row['trouble']}")

        if shown in answers:
            whole: Json = answers[shown]["whole"]
        elif shown:
            whole = no_snapshot(models[shown], f"Replica {shown} does not answer.")
        else:
            whole = no_snapshot(next(iter(up)), "The fleet cannot serve.")
        return whole | {
            "fleet": rows,
            **chat_box(self._models, whole["model"]),
            "warning": " ".join(filter(None, [whole["warning"], *warnings])),
            "timeline": with_refusals(whole["timeline"], self.refused, time.monotonic()),
            # A replica's own count has refusals that another replica then served.
            "refusals": refusal_shares(self._refusals),
        }

    async def _ask(self, shown: str) -> dict[str, Json]:
        asked = [
            roster.ask_all("snapshot", shown, patience=_PATIENCE_SECONDS)
            for roster in self._rosters.values()
        ]
        answers = [answer for each in await asyncio.gather(*asked) for answer in each]
        return {answer["summary"]["replica"]: answer for answer in answers}
