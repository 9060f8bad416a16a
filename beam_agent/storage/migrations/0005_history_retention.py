"""How long the history is kept, which all the processes that record in it follow."""

from alembic.operations import Operations
from sqlalchemy import BigInteger, Column

from beam_agent.storage.schema import Key

revision = "0005"
down_revision = "0004"


def upgrade(op: Operations) -> None:
    op.create_table(
        "beam_agent_history_retention",
        Column("name", Key, primary_key=True),
        Column("value", BigInteger, nullable=False),
    )
