"""A problem of any operation as JSON, in place of a product's columns; and verdicts."""

import json
from contextlib import suppress

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_PRODUCT = (
    *("m", "n", "k", "dtype", "layout", "bits", "group_size", "mode", "batch", "op"),
    *("bias", "activation", "residual", "group", "precision"),
)


def _columns(kind, names):
    return [sa.Column(name, kind, nullable=False) for name in names.split()]


def _problem(values):
    """A damaged value is carried over as text, and costs a reader only its own row."""
    record = dict(zip(_PRODUCT, values, strict=True))
    record |= {name: bool(record[name]) for name in ("bias", "residual")}
    with suppress(ValueError, TypeError, RecursionError):
        record["group"] = json.loads(record["group"])
    return json.dumps(record, default=repr)


def _generalize(name):
    op.add_column(name, sa.Column("operation", sa.Text))
    op.add_column(name, sa.Column("problem", sa.Text))
    connection = op.get_bind()
    table = sa.table(name, *map(sa.column, ("id", *_PRODUCT)))
    found = connection.execute(sa.select(table)).all()
    if found:
        fill = f"UPDATE {name} SET operation = 'matmul', problem = :problem WHERE id = :id"
        values = [{"id": row[0], "problem": _problem(row[1:])} for row in found]
        connection.execute(sa.text(fill), values)
    with op.batch_alter_table(name) as batch:
        for column in _PRODUCT:
            batch.drop_column(column)
        for column in ("operation", "problem"):
            batch.alter_column(column, nullable=False)


def upgrade():
    _generalize("winners")
    _generalize("trials")
    op.create_table(
        "verdicts",
        *_columns(sa.Integer, "id device_id"),
        *_columns(sa.Text, "model name"),
        *_columns(sa.Integer, "batch tokens"),
        *_columns(sa.Text, "way rates mlx os driver tf32 nax blas created"),
        sa.PrimaryKeyConstraint("id", name="pk_verdicts"),
        sa.ForeignKeyConstraint(["device_id"], ["devices.id"], name="fk_verdicts_device_id"),
        sa.UniqueConstraint("device_id", "model", "batch", "tokens", name="uq_verdicts"),
    )
