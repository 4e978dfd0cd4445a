"""What the policy keeps from one deploy to the next.

Serve makes the policy object anew after every build, from a pickled copy of its module. This
module is imported by Serve's controller, and lasts as long as that does.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from serve_app.autoscaling.demand import DemandHistory, ScalingLimits

if TYPE_CHECKING:
    from serve_app.planning.plan import Plan

_FORGOTTEN_AFTER_S = 600  # without a decision for this long, the application had been deleted


@dataclass
class PolicyMemory:
    histories: dict[str, DemandHistory] = field(default_factory=dict)
    limits: dict[str, ScalingLimits] = field(default_factory=dict)
    plan: "Plan | None" = None
    used_at: float = 0.0


_BY_APPLICATION: dict[str, PolicyMemory] = {}


def memory_of(app_name: str, now: float) -> PolicyMemory:
    memory = _BY_APPLICATION.get(app_name)
    if memory is None or not 0 <= now - memory.used_at <= _FORGOTTEN_AFTER_S:
        memory = _BY_APPLICATION[app_name] = PolicyMemory()
    memory.used_at = now
    return memory
