"""The lab's views, and the answer to a request for one."""

from typing import Any

from headway.core.errors import InvalidRequest
from headway.web.lab.controls import FieldError, blaming
from headway.web.lab.view import Json
from headway.web.lab.views import batching, chunking, graphs, load, paging, sizing, speed

VIEWS = {
    "batching": batching.VIEW,
    "paging": paging.VIEW,
    "chunking": chunking.VIEW,
    "graphs": graphs.VIEW,
    "speed": speed.VIEW,
    "sizing": sizing.VIEW,
    "load": load.VIEW,
}


def answer(name: str, given: Any) -> Json:
    """A wrong value is part of using the page, so it gets an answer and not an error."""
    if name not in VIEWS or not isinstance(given, dict):
        raise InvalidRequest(f"Send an object to one of the views: {', '.join(VIEWS)}.")
    values = {}
    try:
        for field, control in VIEWS[name].controls.items():
            with blaming(field):
                values[field] = control.read(str(given.get(field, control.default)))
        headlines, plots = VIEWS[name].draw(**values)
    except FieldError as error:
        # A message may quote half of a surrogate pair, which cannot be sent.
        return {"field": error.field, "problem": str(error).encode(errors="replace").decode()}
    return {"headlines": [h._asdict() for h in headlines], "plots": [p._asdict() for p in plots]}
