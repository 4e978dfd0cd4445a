"""Finds the cause in the tracebacks that Ray Serve gives as a status message."""

import re


def load_failure(status: str, message: str) -> str | None:
    """Why a deployment cannot start, from Ray Serve's status and its message with a traceback."""
    if causes := re.findall(r"^[\w.]*LoadError: (.*)", message, re.MULTILINE):
        return causes[-1]
    # A replica that dies during a deploy gives this status too, but Ray replaces that one.
    if status == "DEPLOY_FAILED" and "failed to start" in message:
        return message.strip().splitlines()[-1]
    return None


def last_error(traceback: str) -> str:
    return re.split(r"^[\w.]+Error: ", traceback, flags=re.MULTILINE)[-1].strip()
