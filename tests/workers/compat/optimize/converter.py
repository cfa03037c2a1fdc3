"""One converter process for many tests, since importing torch's compiler takes far longer than a conversion.

It finds every engine twice as quick. What a timing decides belongs in the benchmarks.
"""

import json
import subprocess
import sys
from pathlib import Path

from tests.support.server import ROOT


class SharedConverter:
    def __init__(self):
        self.conversions = 0
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen([sys.executable, "-m", __name__], cwd=ROOT, **pipes)

    def __call__(self, draft, on_start):
        self.conversions += 1
        (draft / "entry").mkdir()
        print(draft, file=self.process.stdin, flush=True)
        return draft / "entry", json.loads(self.process.stdout.readline())


if __name__ == "__main__":
    import torch

    from ts._optimize.engines import build, converter

    torch.set_num_threads(1)
    build._speed_up = lambda *_: 2.0
    build._own_memory = lambda: 0  # It would collect garbage twice for each.
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        print(json.dumps(converter.convert(Path(line.strip()))), file=answers, flush=True)
