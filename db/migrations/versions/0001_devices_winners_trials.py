"""Devices, winners, trials and the service's jobs."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _columns(kind, names, *, nullable=False):
    return [sa.Column(name, kind, nullable=nullable) for name in names.split()]


def _measurement(table):
    return [
        *_columns(sa.Integer, "id device_id"),
        *_columns(sa.Text, "problem_key"),
        *_columns(sa.Integer, "m n k batch"),
        *_columns(sa.Text, "op dtype layout"),
        *_columns(sa.Integer, "bits group_size", nullable=True),
        *_columns(sa.Text, "mode activation", nullable=True),
        *_columns(sa.Boolean, "bias residual"),
        *_columns(sa.Text, "group precision kernel params source"),
        *_columns(sa.Text, "mlx os driver tf32 nax blas created"),
        sa.PrimaryKeyConstraint("id", name=f"pk_{table}"),
        sa.ForeignKeyConstraint(["device_id"], ["devices.id"], name=f"fk_{table}_device_id"),
    ]


def upgrade():
    op.create_table(
        "devices",
        *_columns(sa.Integer, "id"),
        *_columns(sa.Text, "backend name architecture"),
        *_columns(sa.Integer, "cores"),
        sa.PrimaryKeyConstraint("id", name="pk_devices"),
        sa.UniqueConstraint("backend", "name", "architecture", "cores", name="uq_devices"),
    )
    op.create_table(
        "winners",
        *_measurement("winners"),
        *_columns(sa.Integer, "m_low m_high"),
        *_columns(sa.Text, "state bound"),
        *_columns(sa.Double, "speedup low high stock_us tuned_us floor_us error"),
        *_columns(sa.BigInteger, "scratch_bytes"),
        sa.UniqueConstraint("device_id", "problem_key", name="uq_winners"),
    )
    op.create_table(
        "trials",
        *_measurement("trials"),
        *_columns(sa.Text, "fingerprint status detail"),
        *_columns(sa.Double, "time_us stock_us error", nullable=True),
        sa.UniqueConstraint("fingerprint", name="uq_trials"),
    )
    op.create_index("ix_trials_problem", "trials", ["device_id", "problem_key"])
    op.create_table(
        "jobs",
        *_columns(sa.Integer, "id device_id"),
        *_columns(sa.Text, "state effort problems results note runner created"),
        *_columns(sa.Integer, "attempts"),
        *_columns(sa.Double, "due"),
        sa.PrimaryKeyConstraint("id", name="pk_jobs"),
        sa.ForeignKeyConstraint(["device_id"], ["devices.id"], name="fk_jobs_device_id"),
    )
