"""The supervisor's process, which `app.cli.supervise` becomes.

The first argument is the plan's descriptor, and the rest are only for `ps` to show.
"""

import sys

from app.supervision.supervisor import Supervisor

sys.exit(Supervisor(int(sys.argv[1])).run())
