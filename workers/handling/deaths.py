"""Say how a child died, from its exit code and from what `faulthandler` wrote."""

import re
import signal
import traceback
from pathlib import Path

from workers.failures import Failure, clip, describe_stack, in_handler
from workers.outcome import Fault, Remedy

_FRAME = re.compile(r'File "([^\0\n]+)", line (\d{1,9}) in (.+)')


def explain(
    exit_code: int | None, dump: str, model_dir: Path, *, oom_killed: bool | None, who: str = "it"
) -> Fault:
    """`oom_killed` is whether the kernel killed for memory meanwhile, or None if it does not say."""
    if exit_code is None:
        kind, how = "Exit", f"{who} ended, with a status that was lost when its launcher died"
    elif exit_code >= 0:
        kind, how = "Exit", f"{who} exited with code {exit_code}"
    else:
        kind = next((known.name for known in signal.Signals if known == -exit_code), f"signal {-exit_code}")
        how = f"{who} was killed by {kind} ({signal.strsignal(-exit_code)})"
        if exit_code == -signal.SIGKILL:
            how += {
                True: ", out of memory",
                None: ", likely because the machine was out of memory",
                False: ", from outside: this control group did not run out of memory",
            }[oom_killed]
    location, stack = read_dump(dump, model_dir)
    failure = Failure(kind="death", type=kind, message=how, location=location, traceback=stack)
    return Fault(Remedy.REPLACE, f"Worker died: {how}", failure)


def read_dump(dump: str, model_dir: Path) -> tuple[str, str]:
    """The line that the handler was on, and its stack written as a traceback."""
    threads = dump.split("\n\n")
    # The main thread comes last, after an async handler's feeder.
    handling = [thread for thread in reversed(threads) if in_handler(thread)]
    current = [thread for thread in threads if thread.startswith("Current thread")]
    frames = _FRAME.findall(next(iter(handling + current), ""))
    stack = traceback.StackSummary.from_list(
        [(file, int(line), name, None) for file, line, name in frames[::-1]]
    )
    return describe_stack(stack, model_dir) if stack else ("", clip(dump))
