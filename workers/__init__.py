"""Jobs, queues, pools and workers. Nothing here imports `app` or Starlette."""

from workers import compat

__version__ = "0.1.0"

compat.install()  # Before any module of ours says `import ts`.
