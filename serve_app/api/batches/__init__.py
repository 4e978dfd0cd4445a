"""OpenAI's Files and Batches. To a client, another's are as if they did not exist."""

from serve_app.api.batches import batches, files

ROUTERS = (files.routes, batches.routes)
