"""The pages' routes. A page is the same for everyone; its figures come from routes behind keys."""

import math
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from starlette.responses import FileResponse, HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from headway.core.errors import HeadwayError, InvalidRequest
from headway.loader.together import Models
from headway.server.app import EXCHANGES, create_app, create_bare_app
from headway.server.errors import HttpError
from headway.server.headers import with_headers
from headway.server.json_lists import to_json
from headway.server.keys import Keys
from headway.server.preparer import PreparationTimeout
from headway.server.response import Answer, AnswerResponse
from headway.server.service import LocalService, Service
from headway.server.upload import Upload
from headway.server.workers import Level, Workers
from headway.web.dashboard.snapshot import LocalWatch, Watch
from headway.web.page import PLOTLY, TEMPLATES

_LAB_SECONDS = 60
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


def _page(name: str, **values: Any) -> Response:
    return HTMLResponse(TEMPLATES.get_template(name).render(values), headers=_HEADERS)


def create_site(service: Service, keys: Keys, origins: Sequence[str], watch: Watch) -> ASGIApp:
    """The API, the dashboard and the lab."""
    app = create_app(service, keys)
    answer_error: Any = app.exception_handlers[HeadwayError]

    @app.exception_handler(HeadwayError)
    async def note_refusal(request: Request, error: HeadwayError) -> Any:
        scope = request.scope
        before_the_engine = isinstance(error, InvalidRequest | HttpError | PreparationTimeout)
        if before_the_engine and scope["path"] in EXCHANGES:
            watch.refused.add(scope["caller"].tenant(""), error, scope["request_id"])
        return await answer_error(request, error)

    # Ollama's clients ask for the head of this page, to see whether the server is up.
    @app.api_route("/", methods=["GET", "HEAD"])
    async def dashboard() -> Response:
        return _page("dashboard.html", needs_key=keys.required, has_dashboard=True)

    @app.get("/dashboard/state")
    async def state(request: Request) -> Response:
        return JSONResponse(await watch(request.query_params.get("replica", "")))

    _add_lab(app, needs_key=keys.required, has_dashboard=True)
    return with_headers(app, origins)


def create_local_site(models: Models, keys: Keys, origins: Sequence[str] = ()) -> ASGIApp:
    service = LocalService(models)
    return create_site(service, keys, origins, LocalWatch(service))


def create_lab_app() -> ASGIApp:
    app = create_bare_app(Keys())
    app.add_route("/", lambda request: RedirectResponse("lab"))
    _add_lab(app)
    return with_headers(app, ())


def _add_lab(app: FastAPI, **page: bool) -> None:
    """The planner is imported on first use, so that a server starts without it."""
    # Simulations share the GIL with the engine's loop, so they take turns.
    workers = Workers("lab", Level(math.inf, _LAB_SECONDS))

    @app.get("/lab")
    def lab() -> Response:
        from headway.web.lab.catalogue import VIEWS

        return _page("lab.html", views=VIEWS, **page)

    @app.post("/lab/{view}")
    async def draw(view: str, request: Request) -> Response:
        upload = await Upload.receive(request)

        def job() -> str:
            from headway.web.lab import catalogue

            return to_json(catalogue.answer(view, upload.parse()))

        async def write(answer: Answer) -> None:
            with closing(upload):
                answer.body.write(
                    await workers.run(job, request.scope["caller"].tenant(""), upload.size)
                )

        return AnswerResponse(write)

    @app.get("/static/plotly.js")
    def plotly() -> Response:
        return FileResponse(str(PLOTLY))

    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
