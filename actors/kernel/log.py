"""The one logger of the runtime."""

import logging

log = logging.getLogger("unknot")
