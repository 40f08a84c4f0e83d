"""A fleet as Ray Serve deployments. `serve deploy` imports `build`."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ray import serve
from starlette.types import ASGIApp

from headway.core.errors import OptionError
from headway.core.logs import LogSettings
from headway.fleet.cluster import find_nodes, keep_replica_port_private
from headway.fleet.file import Fleet, read_fleet
from headway.fleet.front import Handles, create_front
from headway.fleet.link import Pinned
from headway.fleet.placement import Demand, place, size_replicas
from headway.fleet.replica import EngineReplica
from headway.server.headers import check_origins
from headway.server.keys import Keys

DRAIN_SECONDS = 600

_LOGGING = {"log_level": "WARNING", "enable_access_log": False}
_SHARED: dict[str, Any] = {
    # The engine's admission decides, so Ray must hold nothing back.
    "max_ongoing_requests": 2**20,
    "graceful_shutdown_timeout_s": DRAIN_SECONDS,
    "graceful_shutdown_wait_loop_s": 0.5,
    "logging_config": _LOGGING,
}


def _engines(index: int, demand: Demand, logs: LogSettings) -> serve.Application:
    entry, needs = demand.entry, demand.resources
    replicas = entry.replicas
    scale: dict[str, Any] = {"num_replicas": replicas.min}
    if replicas.max > replicas.min:
        autoscaling = {
            "min_replicas": replicas.min,
            "max_replicas": replicas.max,
            # A busy replica's feed counts as one more.
            "target_ongoing_requests": (replicas.target or max(1, demand.limits.slots // 2)) + 1,
            "upscale_delay_s": replicas.up_after,
            "downscale_delay_s": replicas.down_after,
            "look_back_period_s": min(30, max(2, 2 * replicas.up_after)),
            "metrics_interval_s": min(10, max(1, replicas.up_after / 2)),
        }
        scale = {"autoscaling_config": autoscaling}
    deployment = serve.deployment(
        name=f"{index}-" + re.sub(r"[^\w.-]", "_", entry.name)[-48:],
        ray_actor_options={
            "num_cpus": needs["CPU"],
            "num_gpus": needs.get("GPU", 0),
            "memory": needs["memory"],
            "resources": entry.resources.custom,
        },
        request_router_config={"request_router_class": Pinned},
        health_check_period_s=2,
        health_check_timeout_s=10,
        max_constructor_retry_count=2,
        **_SHARED,
        **scale,
    )
    return deployment(EngineReplica).bind(entry.name, entry.model, demand.options, logs)


@contextmanager
def deployed(
    name: str, demands: list[Demand], shared_ray: bool, logs: LogSettings
) -> Iterator[Handles]:
    """The engines alone, for a front in this process, which spares each token Ray's proxy."""
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    serve.start(proxy_location="Disabled", logging_config=_LOGGING)
    prefix = "headway-" + re.sub(r"[^\w.-]", "_", name)
    targets = [
        serve.RunTarget(_engines(index, demand, logs), f"{prefix}-{index}", route_prefix=None)
        for index, demand in enumerate(demands)
    ]
    handles = []
    try:
        try:
            handles = serve.run_many(targets)
        except RuntimeError as error:
            apps = serve.status().applications.values()
            reports = "\n".join(each.message for app in apps for each in app.deployments.values())
            cause = re.findall(r"headway\.core\.errors\.\w+: (.*)", reports) or [
                f"{error} {reports}"
            ]
            raise OptionError(f"a replica did not start: {cause[-1]}") from error
        yield {each.entry.name: handle for each, handle in zip(demands, handles, strict=True)}
    finally:
        for handle in handles:
            handle.shutdown()
        if shared_ray:
            _remove({target.name for target in targets})


def _remove(names: set[str]) -> None:
    if serve.status().applications.keys() <= names:
        serve.shutdown()  # Or whoever uses Serve next would find it without a proxy.
        return
    for name in names:
        serve.delete(name)


class Ingress:
    def __init__(
        self, fleet: Fleet, handles: Handles, keys_file: Path | None, origins: list[str]
    ) -> None:
        keep_replica_port_private()
        LogSettings().apply()
        keys = Keys(os.environ.get("HEADWAY_API_KEY"), keys_file)
        self._site = create_front(fleet, handles, keys, origins)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._site


def build(args: Mapping[str, Any]) -> serve.Application:
    """Takes `file`, and optionally `api_keys` and `allowed_origins`."""
    if "file" not in args or args.keys() - {"file", "api_keys", "allowed_origins"}:
        raise OptionError("args needs file, and may have api_keys and allowed_origins")
    fleet, origins = read_fleet(Path(args["file"])), list(args.get("allowed_origins", ()))
    check_origins(origins)
    place(demands := size_replicas(fleet), find_nodes())
    engines = {
        each.entry.name: _engines(index, each, LogSettings()) for index, each in enumerate(demands)
    }
    keys_file = Path(args["api_keys"]).resolve() if "api_keys" in args else None
    ingress = serve.deployment(name="front", ray_actor_options={"num_cpus": 0}, **_SHARED)
    return ingress(serve.ingress()(Ingress)).bind(fleet, engines, keys_file, origins)
