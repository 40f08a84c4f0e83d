"""The pages' routes. A page is the same for everyone; its figures come from routes behind keys."""

import asyncio
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from starlette.responses import FileResponse, HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.staticfiles import StaticFiles

from headway.assembly.model import Model
from headway.server.app import create_bare_app
from headway.server.guard import read_json
from headway.server.keys import Keys
from headway.web.dashboard.history import History
from headway.web.dashboard.snapshot import snapshot
from headway.web.page import PLOTLY, TEMPLATES

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


def _page(name: str, **values: Any) -> Response:
    return HTMLResponse(TEMPLATES.get_template(name).render(values), headers=_HEADERS)


def add_pages(app: FastAPI, model: Model, name: str, keys: Keys) -> None:
    history = History(model.engine)
    model.engine.observers.append(history)

    @app.get("/", include_in_schema=False)
    async def dashboard() -> Response:
        return _page("dashboard.html", needs_key=keys.required, has_dashboard=True)

    @app.get("/dashboard/state", include_in_schema=False)
    async def state() -> Response:
        return JSONResponse({"model": name} | snapshot(model, history, app.state.refusals()))

    _add_lab(app, needs_key=keys.required, has_dashboard=True)


def create_lab_app() -> FastAPI:
    app = create_bare_app(Keys())
    app.add_route("/", lambda request: RedirectResponse("lab"))
    _add_lab(app)
    return app


def _add_lab(app: FastAPI, **page: bool) -> None:
    """The planner is imported on first use, so that a server starts without it."""
    # Simulations share the GIL with the engine's loop, so they take turns.
    turn = asyncio.Lock()

    @app.get("/lab", include_in_schema=False)
    def lab() -> Response:
        from headway.web.lab.catalogue import VIEWS

        return _page("lab.html", views=VIEWS, **page)

    @app.post("/lab/{view}", include_in_schema=False)
    async def draw(view: str, request: Request) -> Response:
        from headway.web.lab.catalogue import answer

        given = await read_json(request)
        async with turn:
            return JSONResponse(await asyncio.to_thread(answer, view, given))

    @app.get("/static/plotly.js", include_in_schema=False)
    def plotly() -> Response:
        return FileResponse(str(PLOTLY))

    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
