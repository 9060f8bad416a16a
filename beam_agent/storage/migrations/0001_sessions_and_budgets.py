"""Sessions and budgets."""

from alembic.operations import Operations
from sqlalchemy import BigInteger, Boolean, Column, Integer, LargeBinary, Text

from beam_agent.storage.schema import Key

revision = "0001"
down_revision = None


def upgrade(op: Operations) -> None:
    op.create_table(
        "beam_agent_sessions",
        Column("id", Key, primary_key=True),
        Column("epoch", Text, nullable=False),
        Column("turns", Integer, nullable=False),
        Column("length", Integer, nullable=False),
        Column("updated_ms", BigInteger, nullable=False),
        Column("holder", Text),
        Column("held_until_ms", BigInteger, nullable=False),
        Column("resuming", Boolean, nullable=False),
        Column("metrics", LargeBinary),
        Column("suspended", LargeBinary),
    )
    op.create_table(
        "beam_agent_turns",
        Column("session_id", Key, primary_key=True),
        Column("number", Integer, primary_key=True),
        Column("messages", LargeBinary, nullable=False),
        Column("context", LargeBinary),
    )
    op.create_table(
        "beam_agent_budgets",
        Column("name", Key, primary_key=True),
        Column("tokens", BigInteger, nullable=False),
        Column("cost", BigInteger, nullable=False),
    )
    op.create_table(
        "beam_agent_budget_holds",
        Column("budget", Key, primary_key=True),
        Column("id", Key, primary_key=True),
        Column("tokens", BigInteger, nullable=False),
        Column("cost", BigInteger, nullable=False),
        Column("expires_ms", BigInteger, nullable=False),
    )
