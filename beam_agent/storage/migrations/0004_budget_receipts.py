"""What each process has charged to a budget, so that it can try a charge again."""

from alembic.operations import Operations
from sqlalchemy import BigInteger, Column

from beam_agent.storage.schema import Key

revision = "0004"
down_revision = "0003"


def upgrade(op: Operations) -> None:
    op.create_table(
        "beam_agent_budget_receipts",
        Column("id", Key, primary_key=True),
        Column("tokens", BigInteger, nullable=False),
        Column("cost", BigInteger, nullable=False),
        Column("keep_until_ms", BigInteger, nullable=False, index=True),
    )
