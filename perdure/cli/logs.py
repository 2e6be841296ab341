"""Logging for the command's own process. As a library, Perdure sets none up."""

import logging
import os
import sys
from enum import StrEnum

import structlog
from structlog.processors import TimeStamper
from structlog.typing import EventDict, Processor

from perdure.errors import ConfigurationError
from perdure.printing import inert

FORMAT_VARIABLE = "PERDURE_LOG_FORMAT"
as_json = False


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


class _Stderr(logging.Handler):
    """Looks the stream up each time, since a progress bar replaces it to keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            # In one write, so that the lines of several processes do not mix.
            sys.stderr.write(f"{self.format(record)}\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)


def configure(level: int, *, detailed: bool) -> None:
    """Anything that the user's own module has set up stays as it is."""
    if not (structlog.is_configured() or logging.getLogger().handlers):
        renderer = structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty()) if detailed else _sentence
        _install(level, [TimeStamper("%Y-%m-%d %H:%M:%S")], [_made_inert, renderer])


def follow_variable() -> None:
    """Switch to JSON if it is asked for. Call it before the user's module is imported, which may log."""
    global as_json
    wanted = os.environ.get(FORMAT_VARIABLE) or Format.TEXT
    if wanted not in list(Format):
        raise ConfigurationError(f"{FORMAT_VARIABLE} must be {' or '.join(Format)}: {wanted!r}.")
    if wanted == Format.JSON and not as_json:
        as_json = True
        fields: list[Processor] = [TimeStamper("iso"), structlog.stdlib.add_logger_name, _add_pid]
        _install(logging.INFO, fields, [structlog.processors.JSONRenderer()])
        logging.captureWarnings(True)
        sys.excepthook = lambda *error: logging.getLogger("perdure").critical("Crashed.", exc_info=error)


def _install(level: int, fields: list[Processor], rendering: list[Processor]) -> None:
    shared = [structlog.contextvars.merge_contextvars, structlog.stdlib.add_log_level, *fields]
    structlog.configure(
        [structlog.stdlib.filter_by_level, *shared, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
        wrapper_class=structlog.stdlib.BoundLogger,
    )
    handler = _Stderr()
    handler.formatter = structlog.stdlib.ProcessorFormatter(
        foreign_pre_chain=shared,
        processors=[
            structlog.stdlib.ProcessorFormatter.remove_processors_meta,
            structlog.processors.format_exc_info,  # Plain, since rich's would show local variables.
            *rendering,
        ],
    )
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("perdure").setLevel(level)


def _add_pid(_: object, __: str, event: EventDict) -> EventDict:
    return {"pid": os.getpid(), **event}


def _made_inert(_: object, __: str, event: EventDict) -> EventDict:
    return {key: inert(value) if isinstance(value, str) else value for key, value in event.items()}


def _sentence(_: object, __: str, event: EventDict) -> str:
    return "\n".join(str(event[key]) for key in ("event", "exception") if key in event)
