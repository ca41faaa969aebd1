"""One line a record, as text or JSON. Structured fields travel in `extra=fields(...)`."""

import json
import logging
import time
from collections.abc import Mapping

from deviceplugin.text import printable


def fields(**values: object) -> Mapping[str, object]:
    return {"fields": values}


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        when = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created)) + f".{int(record.msecs):03d}Z"
        extra = {key: value for key, value in getattr(record, "fields", {}).items() if value not in (None, "")}
        if record.exc_info:
            extra["traceback"] = self.formatException(record.exc_info)
        level, message = record.levelname.lower(), record.getMessage()
        if self._as_json:
            return json.dumps({"time": when, "level": level, "message": message, **extra})
        pairs = "".join([f" {key}={_quoted(str(value))}" for key, value in extra.items()])
        return printable(f"{when} {level:<7} {message}{pairs}")


def _quoted(value: str) -> str:
    return json.dumps(value, ensure_ascii=False) if " " in value or '"' in value or "=" in value else value


def configure(log_format: str) -> None:
    # No line shows its caller, thread or process. These are the switches that logging documents for that.
    logging._srcfile = None
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json=log_format == "json"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("deviceplugin").setLevel(logging.INFO)
