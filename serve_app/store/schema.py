"""Brings a store to this release's format, and never touches one of a newer release."""

import threading
from pathlib import Path

from sqlalchemy import Connection, inspect, text

from serve_app.store.errors import StoreUnavailable

REVISION = "1"  # of the latest migration
_ALEMBIC_LOCK = threading.Lock()  # its context is global


def revision_of(connection: Connection) -> str | None:
    if not inspect(connection).has_table("alembic_version"):
        return None
    return connection.scalar(text("SELECT version_num FROM alembic_version"))


def upgrade(connection: Connection) -> None:
    """In one transaction, in which no other process may migrate."""
    # Most starts find the store up to date, and save these imports.
    from alembic import command
    from alembic.config import Config
    from alembic.script import ScriptDirectory

    config = Config(attributes={"connection": connection})
    scripts = Path(__file__).with_name("migrations")
    config.set_main_option("script_location", str(scripts).replace("%", "%%"))
    known = {each.revision for each in ScriptDirectory.from_config(config).walk_revisions()}
    if revision_of(connection) not in {None, *known}:
        raise StoreUnavailable(
            "a newer release of Fleetserve, or another program, has written it. Upgrade, or set "
            "args.store to another"
        )
    with _ALEMBIC_LOCK:
        command.upgrade(config, "head")
