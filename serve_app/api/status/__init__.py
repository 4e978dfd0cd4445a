"""How the fleet and each model are doing. Nothing here wakes a model."""

from serve_app.api.status import plan, probes

ROUTERS = (probes.public, probes.routes, plan.routes)
