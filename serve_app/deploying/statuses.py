"""What a deployment's status in Ray Serve means, and the cause in its message's traceback."""

import re


def is_updating(status: str, is_behind: bool) -> bool:
    """Whether a deploy is still changing it. `is_behind`: its new version has not taken over.

    Autoscaling overwrites UPDATING, and the status does not return to that.
    """
    return status == "UPDATING" or (is_behind and status in ("UPSCALING", "DOWNSCALING"))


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
