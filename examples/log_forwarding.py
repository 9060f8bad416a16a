"""Forward events as JSON lines through standard logging. No run waits for a write.

Swap the StreamHandler for a SysLogHandler, or for your log shipper's handler.
"""

import logging
import sys

import structlog
from beam_agent.handlers import logs
from calculator import agent

logging.basicConfig(
    handlers=[logging.StreamHandler(sys.stdout)], level=logging.INFO, format="%(message)s"
)
json_lines = [
    structlog.contextvars.merge_contextvars,
    structlog.processors.add_log_level,
    structlog.processors.TimeStamper(fmt="iso"),
    structlog.processors.JSONRenderer(),
]
logger = structlog.wrap_logger(logging.getLogger("agents"), json_lines)

with logs.attach(logger), structlog.contextvars.bound_contextvars(request_id="r-1"):
    agent.run_sync("What is 21 + 21?")
