"""Key entries and verdicts by environment too, and give a verdict its context and limits."""

import json
from contextlib import suppress

import sqlalchemy as sa
from alembic import op

from autotune.ops import registry

revision = "0003"
down_revision = "0002"

_ENVIRONMENT = ("mlx", "os", "driver", "tf32", "nax", "blas")


def _mark_partial_ranges_stale():
    """An entry now serves its whole range, so one imported for less must be confirmed again."""
    connection = op.get_bind()
    found = connection.execute(sa.text("SELECT id, problem, m_low, m_high FROM winners")).all()
    for number, problem, *sizes in found:
        # Readers leave out a damaged row, and one of an unknown operation.
        with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
            if registry.from_record(json.loads(problem)).size_range != tuple(sizes):
                mark = sa.text("UPDATE winners SET state = 'stale' WHERE id = :id")
                connection.execute(mark, {"id": number})


def upgrade():
    _mark_partial_ranges_stale()
    with op.batch_alter_table("winners") as batch:
        batch.drop_column("m_low")
        batch.drop_column("m_high")
        batch.drop_constraint("uq_winners")
        batch.create_unique_constraint("uq_winners", ["device_id", "problem_key", *_ENVIRONMENT])
    with op.batch_alter_table("verdicts") as batch:
        batch.add_column(sa.Column("context", sa.Integer, nullable=False, server_default="0"))
        batch.add_column(sa.Column("limits", sa.Text, nullable=False, server_default="{}"))
        batch.drop_constraint("uq_verdicts")
        step = ("model", "batch", "tokens", "context")
        batch.create_unique_constraint("uq_verdicts", ["device_id", *step, *_ENVIRONMENT])
