"""The replay cache, long-term memory and the effector's leases."""

from alembic.operations import Operations
from sqlalchemy import BigInteger, Column, Integer, LargeBinary, Text

from beam_agent.storage.schema import Key

revision = "0002"
down_revision = "0001"


def upgrade(op: Operations) -> None:
    op.create_table(
        "beam_agent_replays",
        Column("id", Key, primary_key=True),
        Column("value", LargeBinary, nullable=False),
        Column("keep_until_ms", BigInteger, nullable=False, index=True),
    )
    op.create_table(
        "beam_agent_longterm",
        Column("owner", Key, primary_key=True),
        Column("name", Key, primary_key=True),
        Column("value", LargeBinary, nullable=False),
    )
    op.create_table(
        "beam_agent_effects",
        Column("id", Key, primary_key=True),
        Column("holder", Text, nullable=False),
        Column("held_until_ms", BigInteger, nullable=False),
        Column("attempts", Integer, nullable=False),
        Column("result", LargeBinary),
        Column("keep_until_ms", BigInteger, nullable=False, index=True),
    )
