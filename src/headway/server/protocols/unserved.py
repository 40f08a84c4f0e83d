"""What a request may hold that only its vendor's own servers could act on."""

import logging
from collections.abc import Iterable

from headway.core.errors import InvalidRequest

logger = logging.getLogger(__name__)

_MOST_LOGGED = 16


def log_passed_over(kinds: Iterable[str]) -> None:
    """One line for a request, with the types of the tools and items that it is served without."""
    if named := [f"{kind!r:.60}" for kind in list(dict.fromkeys(kinds))[:_MOST_LOGGED]]:
        logger.info("passed over what this server cannot run or read: %s", ", ".join(named))


def forced_tool_error(kind: object) -> InvalidRequest:
    message = f"tool_choice forces a tool of type {kind!r:.60}, which this server cannot run."
    return InvalidRequest(message, "tool_choice", "unsupported_parameter")
