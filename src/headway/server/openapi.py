"""The description at /openapi.json. Routes read their own bodies, so it is put together here."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from pydantic.json_schema import models_json_schema

from headway.server.bodies import Body

Json = dict[str, Any]

_OBJECT = {"application/json": {"schema": {"type": "object"}}}
_MESSAGE = {
    "type": "object",
    "properties": {"message": {"type": "string"}},
    "required": ["message"],
}
# Ollama's routes give the message alone.
_CAUSE = {"anyOf": [_MESSAGE, {"type": "string"}]}
_ERROR = {"type": "object", "properties": {"error": _CAUSE}, "required": ["error"]}
_REFUSAL = {"description": "A refusal", "content": {"application/json": {"schema": _ERROR}}}
_READINGS = {
    "/v1/models": _OBJECT,
    "/v1/models/{model}": _OBJECT,
    "/health": _OBJECT,
    **dict.fromkeys(("/api/tags", "/api/ps", "/api/version"), _OBJECT),
    "/metrics": {"text/plain": {"schema": {"type": "string"}}},
}


def _responses(content: Mapping[str, Any]) -> Json:
    return {"200": {"description": "The answer", "content": content}, "default": _REFUSAL}


def describe_api(bodies: Mapping[str, tuple[type[Body], ...]], needs_key: bool) -> Json:
    """`bodies` lists what may be posted to each path."""
    models = dict.fromkeys(body for each in bodies.values() for body in each)
    references, definitions = models_json_schema(
        [(body, "validation") for body in models], ref_template="#/components/schemas/{model}"
    )
    paths: Json = {path: {"get": {"responses": _responses(c)}} for path, c in _READINGS.items()}
    paths["/health"]["get"]["security"] = []
    paths["/v1/models/{model}"]["parameters"] = [
        {"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}
    ]
    for path, accepted in bodies.items():
        schemas = [references[body, "validation"] for body in accepted]
        schema = schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
        stream = "application/x-ndjson" if path.startswith("/api/") else "text/event-stream"
        events: Json = {stream: {}} if "stream" in accepted[0].model_fields else {}
        body = {"required": True, "content": {"application/json": {"schema": schema}}}
        paths[path] = {"post": {"requestBody": body, "responses": _responses(_OBJECT | events)}}
    schemes = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Headway", "version": version("headway")},
        "paths": paths,
        "components": {"schemas": definitions["$defs"], "securitySchemes": schemes},
        "security": [{name: []} for name in schemes if needs_key],
    }
