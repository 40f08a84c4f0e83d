"""Starts or joins a Ray that sends nothing out, and listens only where it is told to."""

import importlib.util
import logging
import os
import secrets
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path
from socket import create_connection
from typing import Any

from headway.backends.cpu import host
from headway.core.errors import OptionError
from headway.fleet.placement import Node
from headway.server.listener import bind

logger = logging.getLogger(__name__)

# Only tokens pass through Ray, and its default would take 30% of the memory.
_OBJECT_STORE_BYTES = 128 * 2**20
_RAYS_OWN_BYTES = 2**30

# Ray shares its cores with the engines. By default it polls ten times a second, records metrics
# that nothing here reads, and hands each message from one thread to another.
_FRUGAL = {
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
}


def quiet_environment(home: Path, loopback: bool) -> dict[str, str]:
    """For Ray's processes. It fills `home`, which takes the place of the user's."""
    # Without this file, Ray asks three clouds' metadata addresses where it is running.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        **{name: os.environ.get(name, value) for name, value in _FRUGAL.items()},
        "HOME": str(home),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
        "TRITON_HOME": os.environ.get("TRITON_HOME") or str(Path.home()),
        "RAY_USAGE_STATS_ENABLED": "0",
        # With statistics off, `ray start --head` still reports that they are.
        "RAY_USAGE_STATS_REPORT_URL": "",
        # Or a call from one of Serve's threads, after Ray has stopped, would start another.
        "RAY_ENABLE_AUTO_CONNECT": "0",
        # By default a worker yields the CPU to every other program.
        "RAY_worker_niceness": "0",
        # Despite the name it applies on Linux, where 0 keeps every port on loopback.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0" if loopback else "1",
    }


def _split(address: str, flag: str) -> tuple[str, str, bool]:
    """Its host, its port, and whether that is loopback."""
    name, _, port = address.rpartition(":")
    if not name or "/" in name or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise OptionError(f"{flag} must be HOST:PORT, such as 192.168.1.10:6379, not {address!r}")
    with suppress(ValueError):
        return name.strip("[]"), port, ip_address(name.strip("[]")).is_loopback
    return name, port, name == "localhost"


@contextmanager
def connect(join: str | None, listen: str | None, **settings: Any) -> Iterator[str]:
    """Gives Ray's address. A Ray that it started is stopped on leaving."""
    if not importlib.util.find_spec("ray"):
        raise OptionError(
            'a fleet needs Ray Serve: run `pip install ".[fleet]"` in the source folder'
        )
    if join and listen:
        raise OptionError("give --address to join a Ray, or --ray-listen to start one, not both")
    name, port, loopback = "127.0.0.1", "0", True
    if given := join or listen:
        name, port, loopback = _split(given, "--address" if join else "--ray-listen")
        _check_address(name, int(port), bool(join))
    with tempfile.TemporaryDirectory(prefix="headway-ray-") as home:
        # Ray reads some of these when it is imported, and its processes inherit the rest.
        own_home = str(Path.home())
        if not join:
            _provide_token()
        os.environ.update(quiet_environment(Path(home), loopback), RAY_GCS_SERVER_PORT=port)
        os.environ.update(RAY_DEDUP_LOGS="0", RAY_COLOR_PREFIX="0")
        if join:
            os.environ["HOME"] = own_home  # It starts no process, and Ray's token is there.
        else:
            settings = {
                "include_dashboard": False,
                "num_cpus": host.default_threads(),
                "object_store_memory": _OBJECT_STORE_BYTES,
                "_memory": max(1, host.available_memory() - _RAYS_OWN_BYTES),
                "_node_ip_address": name,
            } | settings
        import ray

        try:
            ray.init(join or "local", logging_level=logging.WARNING, **settings)
        except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise OptionError(f"cannot {'join' if join else 'start'} Ray: {error}") from error
        try:
            yield str(ray.get_runtime_context().gcs_address)
        finally:
            ray.shutdown()


def _provide_token() -> None:
    """Where Ray's own commands look for it, and not in the private home, so that nodes can join."""
    if os.environ.keys() & {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}:
        return
    path = Path.home() / ".ray/auth_token"
    try:
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            path.touch(0o600)
            path.write_text(secrets.token_hex())
    except OSError as error:
        raise OptionError(f"cannot write {path}: {error.strerror}; set RAY_AUTH_TOKEN") from error
    os.environ["RAY_AUTH_TOKEN_PATH"] = str(path)


def keep_replica_port_private() -> None:
    """Serve opens a port on every interface once a replica has started, and has no setting."""
    import ray
    from ray.serve._private import replica

    own = ray.util.get_node_ip_address()
    address = f"[{own}]:0" if ":" in own else f"{own}:0"
    add_port = vars(replica)["add_port_to_grpc_server"]
    vars(replica)["add_port_to_grpc_server"] = lambda server, _: add_port(server, address)


def _check_address(name: str, port: int, joins: bool) -> None:
    """Ray would try a wrong one for minutes."""
    if not joins:
        with bind(name, port) as socket:
            if ip_address(socket.getsockname()[0]).is_unspecified:
                raise OptionError(
                    "--ray-listen needs the address that other machines reach this by"
                )
        return
    try:
        create_connection((name, port), timeout=10).close()
    except OSError as error:
        raise OptionError(f"no Ray answers at {name}:{port}: {error}") from error


def find_nodes(least: int = 1) -> list[Node]:
    """Waits until there are that many."""
    import ray

    seen = 0
    while len(alive := [node for node in ray.nodes() if node["Alive"]]) < least:
        if len(alive) != seen:
            logger.info("Waiting for nodes: %d of %d", seen := len(alive), least)
        time.sleep(0.5)
    return [Node(f"{n['NodeManagerAddress']} {n['NodeID'][:6]}", n["Resources"]) for n in alive]
