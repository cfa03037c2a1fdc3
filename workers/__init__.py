"""Jobs, queues, pools and workers. Nothing here imports `app` or Starlette."""

from workers import our_ts

__version__ = "0.1.0"

our_ts.install()  # Before any module of ours says `import ts`.
