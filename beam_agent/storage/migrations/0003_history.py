"""Run history."""

from alembic.operations import Operations
from sqlalchemy import BigInteger, Column, Text, text

from beam_agent.storage.schema import Key

revision = "0003"
down_revision = "0002"


def upgrade(op: Operations) -> None:
    table = "beam_agent_history"
    op.create_table(
        table,
        Column("run_id", Key, primary_key=True),
        Column("id", Key, primary_key=True),
        Column("parent_id", Key),
        Column("kind", Key, nullable=False),
        Column("agent", Key, nullable=False),
        Column("name", Key, nullable=False),
        Column("status", Key, nullable=False),
        Column("error", Key),
        Column("started_us", BigInteger, nullable=False),
        Column("duration_us", BigInteger),
        Column("overhead_us", BigInteger),
        Column("input_tokens", BigInteger),
        Column("output_tokens", BigInteger),
        Column("cost_nano_usd", BigInteger),
        Column("seen_ms", BigInteger, nullable=False),
        Column("details", Text, nullable=False),
    )
    op.create_index(f"{table}_by_time", table, ["kind", "started_us"])
    figures = ["agent", "error", "duration_us", "input_tokens", "output_tokens", "cost_nano_usd"]
    whole = text("id = ''")
    of_runs = ["kind", "started_us", *figures, "overhead_us", "status", "seen_ms", "id"]
    op.create_index(f"{table}_of_runs", table, of_runs, sqlite_where=whole, postgresql_where=whole)
    op.create_index(f"{table}_by_name", table, ["kind", "name", "started_us", *figures])
    nested = text("parent_id IS NOT NULL")
    op.create_index(
        f"{table}_by_parent", table, ["parent_id"], sqlite_where=nested, postgresql_where=nested
    )
