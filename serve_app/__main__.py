"""`python -m serve_app` is the `fleetserve` command."""

from serve_app.cli import app

app(prog_name="fleetserve")
