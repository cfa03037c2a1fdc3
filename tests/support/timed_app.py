"""The app, with a route that tells the most CPU time for which its event loop was held since it last told."""

import asyncio
import time

from starlette.responses import JSONResponse

from app.main import create_app


class Stopwatch:
    """Its beat is due every millisecond, so whatever runs between two beats has held the loop."""

    def __init__(self):
        self._last_s = None
        self._longest_s = 0

    async def read(self, request):
        if self._last_s is None:
            self._beat()
        longest_s, self._longest_s = max(self._longest_s, time.thread_time() - self._last_s), 0
        self._last_s = time.thread_time()
        return JSONResponse(longest_s)

    def _beat(self):
        now_s = time.thread_time()
        self._longest_s, self._last_s = max(self._longest_s, now_s - (self._last_s or now_s)), now_s
        asyncio.get_running_loop().call_later(0.001, self._beat)


app = create_app()
app.add_route("/stopwatch", Stopwatch().read)
