"""Structured logging that leaves the host's set-up alone."""

import logging
from typing import Any

import structlog

_unconfigured = structlog.wrap_logger(
    logging.getLogger("perdure"),
    processors=[structlog.stdlib.filter_by_level, structlog.stdlib.render_to_log_kwargs],
    wrapper_class=structlog.stdlib.BoundLogger,
    cache_logger_on_first_use=True,
)


def logger(**fields: Any) -> structlog.stdlib.BoundLogger:
    """The host's structlog if it has configured one, else the standard logger `perdure`.

    Unconfigured structlog would print every level on the host's standard output.
    """
    base = structlog.get_logger("perdure") if structlog.is_configured() else _unconfigured
    bound: structlog.stdlib.BoundLogger = base.bind(**fields)
    return bound
