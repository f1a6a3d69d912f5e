"""Runs migrations inside the transaction that `autotune.store.schema.upgrade` is given."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
context.run_migrations()
