"""The tables in `casecast_store` and the public views in `casecast`."""

from pathlib import Path

from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    for part in ("tables", "views"):
        op.get_bind().exec_driver_sql(Path(__file__).with_name(f"0001_{part}.sql").read_text())
