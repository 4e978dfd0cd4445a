"""Under KubeRay, a model that cannot load is left out, so that the others get their Service.

KubeRay routes to an application only once it is RUNNING, which one failed deployment prevents.
So the ingress deploys the same config again, with a `deploy_id` that names the model. The next
config from the user lacks that id, and the model is tried again.
"""

import os
from collections.abc import Collection

from serve_app import ray_private

_VARIABLE = "RAY_USAGE_STATS_KUBERAY_IN_USE"  # KubeRay sets it in every container
_PREFIX = "left out: "


def is_in_use() -> bool:
    return _VARIABLE in os.environ


def left_out(deploy_id: str | None) -> set[str]:
    if deploy_id and deploy_id.startswith(_PREFIX):
        return set(deploy_id.removeprefix(_PREFIX).split())
    return set()


def leave_out(app_name: str, deploy_id: str | None, names: Collection[str]) -> None:
    """Does nothing if the application has another `deploy_id` by now. It blocks briefly."""
    new_id = _PREFIX + " ".join(sorted({*left_out(deploy_id), *names}))
    ray_private.redeploy(app_name, deploy_id, new_id)
