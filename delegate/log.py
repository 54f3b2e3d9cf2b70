"""The client's log: the logger `delegate`, which is silent until an app configures logging.

| Level | Record |
|---|---|
| WARNING | The CPU stands in for a device. A device is lost, or misses a deadline |
| INFO | A session is ready. A device answers again |
| DEBUG | A call is made again. An embedded server is started |

A record has result codes and counts of nodes. It never has a tensor's values, nor a driver's own
message about a run, which could quote them.
"""

import logging

log = logging.getLogger("delegate")
log.addHandler(logging.NullHandler())
