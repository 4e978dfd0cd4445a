"""Gets a replica's warnings into its log file at once.

Ray Serve's fast path keeps a thousand lines in memory unless one is an error, and takes whatever
reaches stderr for mere information. A process that is killed loses those lines.
"""

import logging
from logging.handlers import MemoryHandler

_serve_logger = logging.getLogger("ray.serve")


class _ToServeLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _serve_logger.handle(record)


_TO_SERVE_LOG = _ToServeLog(logging.WARNING)


def log_at_once(level: int = logging.WARNING) -> None:
    """Call within a replica. It covers every logger, and Python's `warnings`."""
    for handler in _serve_logger.handlers:
        if isinstance(handler, MemoryHandler):
            handler.flushLevel = level
            handler.flush()
    _serve_logger.propagate = False  # as Serve has it; a record would otherwise go round for ever
    logging.root.addHandler(_TO_SERVE_LOG)
    logging.captureWarnings(True)
