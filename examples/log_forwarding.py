"""Forward events as JSON lines through standard logging, off the run's thread.

Swap the StreamHandler for a SysLogHandler, or for your log shipper's handler.
"""

import logging
import sys
from logging.handlers import QueueHandler, QueueListener
from queue import SimpleQueue

import structlog
from beam_agent.handlers import logs
from calculator import agent

records: SimpleQueue[logging.LogRecord] = SimpleQueue()
forwarder = QueueListener(records, logging.StreamHandler(sys.stdout))
logging.basicConfig(handlers=[QueueHandler(records)], level=logging.INFO, format="%(message)s")
structlog.configure(
    processors=[
        structlog.stdlib.filter_by_level,
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.JSONRenderer(),
    ],
    logger_factory=structlog.stdlib.LoggerFactory(),
)

forwarder.start()
with logs.attach(), structlog.contextvars.bound_contextvars(request_id="r-1"):
    agent.run_sync("What is 21 + 21?")
forwarder.stop()
