"""The process that converts a model. Whatever happens to it costs the worker only the speed-up."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ts._optimize.optimizer import Unsafe, in_words

CONVERTER = "relight-converter"  # The last word of its command line.
TIMEOUT_S = 600
NICENESS = 5  # With much more, a server that is always busy would never let it finish.
_FILES, _RESULT, _OUTPUT = "entry", "result.json", "output.txt"
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


def run_converter(draft: Path, on_start: Callable[[int], None]) -> tuple[Path, dict[str, Any]]:
    """Call the function in the draft's parcel. Returns the folder that it filled, and what it returned.

    If the function raised, that is `refused` and the reason. Raises Unsafe if it did not get to an end.
    """
    (draft / _FILES).mkdir()
    ours = os.fspath(Path(__file__).parents[3])
    path = f"[{ours!r}, *sys.path, *{list(map(str, sys.path))!r}]"
    code = f"import sys; sys.path = {path}; from {__name__} import main; main({TIMEOUT_S})"
    command = [sys.executable, "-P", "-c", code, CONVERTER]
    environment = os.environ | _ONE_THREAD | {"CUDA_VISIBLE_DEVICES": "", "TMPDIR": os.fspath(draft)}
    with (
        (draft / _OUTPUT).open("wb") as output,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=output, stderr=output, cwd=draft, env=environment
        ) as process,
    ):
        on_start(process.pid)
        status = process.wait()
    if status == -signal.SIGALRM:
        raise Unsafe(f"converting it took more than {TIMEOUT_S} s")
    if status < 0:
        raise Unsafe(f"the process that was converting it ended with {signal.Signals(-status).name}")
    if status or not (draft / _RESULT).exists():
        last = (draft / _OUTPUT).read_text(errors="replace").strip().rpartition("\n")[2]
        raise Unsafe(f"the process that was converting it ended with status {status}: {last}")
    return draft / _FILES, json.loads((draft / _RESULT).read_bytes())


def main(timeout_s: int) -> None:
    signal.alarm(timeout_s)  # The kernel ends the process then, whatever it is doing.
    threading.Thread(target=_end_with_the_worker, daemon=True).start()
    os.nice(NICENESS)
    Path(_RESULT).write_text(json.dumps(convert(Path.cwd())))
    os._exit(0)


def convert(draft: Path) -> Any:
    from ts._optimize.engines.parcel import read_parcel  # It imports torch.

    try:
        return read_parcel(draft)(draft / _FILES)
    except (MemoryError, OSError, ImportError):  # These say nothing about the model, so they are not kept.
        raise
    except Exception as error:
        if "can't allocate memory" in str(error):
            raise
        for file in (draft / _FILES).iterdir():
            file.unlink()
        return {"refused": in_words(error)}


def _end_with_the_worker() -> None:
    os.read(0, 1)  # Nothing is ever written, so this returns when the worker's process ends.
    os._exit(1)
