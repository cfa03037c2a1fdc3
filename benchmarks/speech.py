"""Measure Whisper, served, beside faster-whisper called directly: python -m benchmarks.speech

Both do the same work: they decode the file and write its English text once, with no timestamps.
The converted models are kept in .benchmarks, so only the first run waits for them.
"""

import argparse
import contextlib
import functools
import io
import site
import statistics
import time
import wave
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from benchmarks import load, servers
from tests.workers.hub import sounds

ENGINE = "OpenVINO"
STATES = servers.CACHE / "speech"
PRECISIONS = {"exact": "float32", "fast": "int8"}  # What faster-whisper computes in, beside each level.

Transcribe = Callable[[int], str]  # It is given the number of beams.


def sentences() -> bytes:
    """The tests' one sentence, five times over."""
    with wave.open(file := io.BytesIO(), "wb") as output:
        output.setparams((1, 2, sounds.RATE, 0, "NONE", ""))
        output.writeframes((np.tile(sounds.speech(), 5).clip(-1, 1) * 32767).astype("<i2").tobytes())
    return file.getvalue()


def direct(model: str, precision: str, recording: bytes) -> Transcribe:
    if find_spec("faster_whisper") is None:
        servers.install_peers()
        site.addsitedir(str(next(servers.PEERS.glob("lib/*/site-packages"))))
    import ctranslate2
    import faster_whisper

    if not (folder := servers.CACHE / "ctranslate2" / model).exists():
        converter = ctranslate2.converters.TransformersConverter
        converter(model, copy_files=["tokenizer.json", "preprocessor_config.json"]).convert(str(folder))
    peer = faster_whisper.WhisperModel(
        str(folder), "cpu", compute_type=precision, cpu_threads=torch.get_num_threads()
    )

    def transcribe(beams: int) -> str:
        phrases, _ = peer.transcribe(
            io.BytesIO(recording), language="en", beam_size=beams, temperature=0, without_timestamps=True
        )
        return "".join(each.text for each in phrases).strip()

    return transcribe


@contextlib.contextmanager
def served(model: str, level: str, recording: bytes) -> Iterator[tuple[servers.Running, Transcribe]]:
    traffic = load.Traffic([recording], "application/octet-stream")
    table = {"url": f"hf:{model}", "optimize": level}
    state = STATES / level
    with servers.serving(servers.RELIGHT, {"speech": table}, state=state) as server:

        def transcribe(beams: int) -> str:
            path = f"{server.path('speech')}?language=en&num_beams={beams}"
            return load.ask(server.port, path, traffic)["text"]

        server.first_answer("speech?num_beams=1", traffic)
        server.wait_for_converter("speech", traffic)
        if reason := server.optimizations("speech")["notInUse"].get(ENGINE):
            raise SystemExit(f"{level} runs without {ENGINE}: {reason}")
        yield server, transcribe


def compare(runs: dict[str, Callable[[], str]], turns: int, seconds: float) -> None:
    """Print each one's median speed, and how many words it wrote, since fewer would be less work."""
    words = {name: len(run().split()) for name, run in runs.items()}
    speeds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(turns):
        for name, run in runs.items():
            started = time.monotonic()
            run()
            speeds[name].append(seconds / (time.monotonic() - started))
    for name, found in speeds.items():
        line = f"  {name}: {statistics.median(found):.1f} times real time, {words[name]} words"
        if level := PRECISIONS.get(name):
            shares = np.divide(found, speeds[f"faster-whisper, {level}"])
            line += f", {statistics.median(shares):.2f} of faster-whisper"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--recording", type=Path, help="up to 30 s of speech")
    parser.add_argument("--levels", nargs="+", choices=["off", *PRECISIONS], default=["off", *PRECISIONS])
    parser.add_argument("--beams", nargs="+", type=int, default=[1, 5])
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    recording = arguments.recording.read_bytes() if arguments.recording else sentences()
    seconds = len(sounds.samples_of(recording)) / sounds.RATE
    with contextlib.ExitStack() as stack:
        running, runs = {}, {}
        for level in arguments.levels:
            running[level], runs[level] = stack.enter_context(served(arguments.model, level, recording))
            if precision := PRECISIONS.get(level):
                runs[f"faster-whisper, {precision}"] = direct(arguments.model, precision, recording)
        for beams in arguments.beams:
            print(f"{seconds:.1f} s of speech, {beams} beam(s)")
            compare(
                {name: functools.partial(run, beams) for name, run in runs.items()}, arguments.turns, seconds
            )
        for level, server in running.items():
            resident = sum(each.memory_info().rss for each in server.processes())
            print(f"{level}: {resident / 2**20:.0f} MB resident, {server.optimizations('speech')}")


if __name__ == "__main__":
    main()
