"""Fuzz one parser with atheris: `python -m tests.fuzz.run TARGET [SECONDS]`.

It prints one input for each place where something was raised. Mend the parser, and add that to `FOUND`.
"""

import sys
import tempfile
import traceback
from pathlib import Path

import atheris

INSTRUMENTED = ["app", "workers", "python_multipart", "tarfile", "yaml", "zipfile"]


def main(name, seconds="60"):
    with atheris.instrument_imports(include=INSTRUMENTED):
        from tests.fuzz.targets import TARGETS
    check, seeds = TARGETS[name]
    places = set()

    def try_input(data):
        try:
            check(data)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            if (place := f"{frame.filename}:{frame.lineno}") not in places:
                places.add(place)
                print(f"FOUND {name} {data!r}\n  {error!r:.200} at {place}", flush=True)

    corpus = Path(tempfile.mkdtemp(prefix=f"fuzz-{name}-"))
    for number, seed in enumerate(seeds):
        (corpus / str(number)).write_bytes(seed)
    options = [f"-max_total_time={seconds}", "-timeout=20", f"-artifact_prefix={corpus}/"]
    atheris.Setup([sys.argv[0], str(corpus), *options], try_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
