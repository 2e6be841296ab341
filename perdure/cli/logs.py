"""Logging for the command's own process. As a library, Perdure sets none up."""

import logging
import sys

import structlog
from structlog.typing import EventDict, Processor

from perdure.printing import inert


class _Stderr(logging.Handler):
    """Looks the stream up each time, since a progress bar replaces it to keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except Exception:
            self.handleError(record)


def configure(level: int, *, detailed: bool) -> None:
    """Anything that the user's own module has set up stays as it is."""
    shared: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper("%Y-%m-%d %H:%M:%S"),
    ]
    if structlog.is_configured() or logging.getLogger().handlers:
        return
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
            _made_inert,
            structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty()) if detailed else _sentence,
        ],
    )
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("perdure").setLevel(level)


def _made_inert(_: object, __: str, event: EventDict) -> EventDict:
    return {key: inert(value) if isinstance(value, str) else value for key, value in event.items()}


def _sentence(_: object, __: str, event: EventDict) -> str:
    return "\n".join(str(event[key]) for key in ("event", "exception") if key in event)
