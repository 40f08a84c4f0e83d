"""The routes of Ollama's API that describe the server and its models."""

from contextlib import closing
from importlib.metadata import version

from fastapi import APIRouter, Request

from headway.frontend.encoder import EncoderFrontend
from headway.frontend.facts import Facts
from headway.frontend.frontend import Frontend
from headway.server.preparer import Preparer
from headway.server.protocols.exchange import Json
from headway.server.protocols.ollama import timestamp
from headway.server.protocols.ollama_body import ShowBody
from headway.server.service import Service
from headway.server.upload import Upload

# Clients compare this with the release of Ollama that brought each feature. It has logprobs.
_OLLAMA_VERSION = "0.12.11"
_NEVER = "9999-12-31T00:00:00Z"


def _details(facts: Facts) -> Json:
    count = facts.parameters
    return {
        "parent_model": "",
        "format": facts.file_format,
        "family": facts.family,
        "families": [facts.family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M",
        "quantization_level": facts.precision.upper().replace(" AND ", "+"),
    }


def _card(name: str, facts: Facts) -> Json:
    sizes = {"size": facts.weight_bytes, "digest": facts.digest}
    return {"name": name, "model": name, **sizes, "details": _details(facts)}


def _capabilities(model: Frontend | EncoderFrontend) -> list[str]:
    if isinstance(model, EncoderFrontend):
        return ["embedding" if model.task == "embed" else "rerank"]
    has = {
        "completion": True,
        "tools": bool(model.template.source),
        "thinking": bool(model.dialect.without_tools.thought_tags),
        "vision": bool(model.image_reader),
        "insert": bool(model.infill),
    }
    return [name for name, is_there in has.items() if is_there]


def _description(model: Frontend | EncoderFrontend) -> Json:
    facts = model.facts
    return {
        "modified_at": timestamp(facts.modified_at),
        "template": model.template.source if isinstance(model, Frontend) else "",
        "details": _details(facts),
        "model_info": {
            "general.architecture": facts.family,
            "general.parameter_count": facts.parameters,
            f"{facts.family}.context_length": model.max_model_len,
            f"{facts.family}.embedding_length": facts.width,
        },
        "capabilities": _capabilities(model),
    }


def ollama_routes(service: Service, preparer: Preparer) -> APIRouter:
    routes, models = APIRouter(), service.catalogue

    @routes.get("/api/version")
    async def read_version() -> Json:
        return {"version": _OLLAMA_VERSION, "headway": version("headway")}

    @routes.get("/api/tags")
    async def list_models() -> Json:
        cards = [
            _card(name, model.facts) | {"modified_at": timestamp(model.facts.modified_at)}
            for name, model in models.items()
        ]
        return {"models": cards}

    @routes.get("/api/ps")
    async def list_loaded() -> Json:
        cards = [
            _card(name, model.facts) | {"expires_at": _NEVER, "context_length": model.max_model_len}
            for name, model in service.models.items()
            if service.is_loaded(name)
        ]
        return {"models": cards}

    @routes.post("/api/show")
    async def show(request: Request) -> Json:
        with closing(await Upload.receive(request)) as upload:
            arrival = await preparer.open(upload, request.scope["caller"])
            body = await preparer.run(lambda: ShowBody.read(upload.parse()), arrival)
        body.model = body.model or body.name
        return _description(models[body.chosen_among(models)])

    return routes
