"""Alembic runs this file, inside the transaction of `schema.upgrade`."""

from alembic import context

from warptune.db.core.schema import version

context.configure(connection=context.config.attributes["connection"], version_table=version.name)
context.run_migrations()
