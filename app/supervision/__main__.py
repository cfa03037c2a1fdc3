"""The supervisor's process, which `app.cli.run` becomes.

The first argument is the plan's descriptor, and the rest are only for `ps` to show.
"""

import sys

from app.supervision.restarts import Restarter

sys.exit(Restarter(int(sys.argv[1])).run())
