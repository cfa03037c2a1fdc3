"""The `torchserve` command. Only a starting server imports more than the standard library."""

import argparse
import contextlib
import functools
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from app.cli.torchserve import pidfile

if TYPE_CHECKING:
    from app.config.settings import TorchServeSettings
    from app.supervision.plan import ProcessSlot

log = logging.getLogger("relight.config")

_STARTED = "Model server started."  # Launchers wait for these words.
_STOP_TIMEOUT_S = 60
_PROPERTY_FLAGS = ("model_store", "workflow_store", "plugins_path", "log_config", "cpp_log_config")


def main(argv: Sequence[str] | None = None) -> None:
    argv = list(sys.argv[1:] if argv is None else argv)
    args = _parser().parse_args([argument for argument in argv if argument != pidfile.JAVA_MAIN])
    try:
        if args.version:
            status = _version()
        elif args.stop:
            status = _stop()
        elif args.foreground or args.ready_fd or _container_wants_foreground():
            status = _start(args)
        else:
            status = _detach(argv)
    except (pidfile.AlreadyRunning, OSError) as error:
        sys.exit(str(error))
    sys.exit(status)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="torchserve", description="Run relight the way TorchServe is run.")
    action = functools.partial(parser.add_mutually_exclusive_group().add_argument, action="store_true")
    action("-v", "--version", help="print the TorchServe version that this stands in for")
    action("--start", help="start the server and return when its ports are open (default)")
    action("--stop", help="stop the server and wait for it to exit")
    flag = parser.add_argument
    switch = functools.partial(flag, action="store_true")
    switch("--foreground", help="do not detach; exit when the server does, with its status")
    flag("--ts-config", metavar="FILE", help="a config.properties file, or a snapshot")
    flag("--model-store", metavar="DIR", help="the folder that holds the archives")
    flag("--workflow-store", metavar="DIR", help="the folder of the workflows (default: the model store)")
    flag("--models", nargs="+", metavar="[NAME=]ARCHIVE", help="the models to load at start-up, or all")
    switch("--no-config-snapshots", "--ncs", help="neither write nor restore snapshots")
    switch("--disable-token-auth", "--dt", help="ask for no keys")
    switch("--enable-model-api", help="allow registering and unregistering models")
    flag("--log-config", metavar="FILE", help="accepted, with no effect: there is no log4j")
    flag("--cpp-log-config", metavar="FILE", help="refused: there is no C++ backend")
    flag("--plugins-path", "--ppath", metavar="DIR", help="refused if it holds Java plugins")
    flag("--ready-fd", type=int, help=argparse.SUPPRESS)
    return parser


def _container_wants_foreground() -> bool:
    """A container ends with its first process, so that one must not detach."""
    return os.getpid() == 1 or os.environ.get("RELIGHT_FOREGROUND", "").lower() in ("1", "true")


def _version() -> int:
    from workers import __version__

    print("TorchServe Version is 0.12.0")  # Scripts parse this line, and expect no other.
    print(f"(provided by relight {__version__})", file=sys.stderr)
    return 0


def _stop() -> int:
    pid = pidfile.running_pid()
    if pid is None:
        print("TorchServe is not currently running.")
        return 0
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGTERM)
    if not pidfile.wait_released(pid, _STOP_TIMEOUT_S):
        print(f"The server (pid {pid}) is still running {_STOP_TIMEOUT_S} s after SIGTERM.", file=sys.stderr)
        return 1
    Path("key_file.json").unlink(missing_ok=True)
    print("TorchServe has stopped.")
    return 0


def _detach(argv: list[str]) -> int:
    """Start the server in a session of its own, and wait until it listens or fails."""
    if pidfile.running_pid():
        raise pidfile.AlreadyRunning
    reader, writer = os.pipe()
    # -P: the user's own app.py or workers.py must not be imported.
    command = [sys.executable, "-P", "-m", "app.cli.torchserve", pidfile.JAVA_MAIN, f"--ready-fd={writer}"]
    supervisor = subprocess.Popen(
        [*command, *argv], stdin=subprocess.DEVNULL, pass_fds=[writer], start_new_session=True
    )
    os.close(writer)
    try:
        if os.read(reader, 1):
            return 0
    except KeyboardInterrupt:
        supervisor.terminate()
    status = supervisor.wait()
    print("The server did not start.", file=sys.stderr)
    return status if status > 0 else 1


def _start(args: argparse.Namespace) -> int:
    for signum in signal.SIGTERM, signal.SIGINT:  # A container's first process has no default.
        signal.signal(signum, lambda *_: sys.exit(0))
    from app.cli.supervise import supervise
    from app.config.settings import SettingsError

    with pidfile.held() as file:
        try:
            settings = _settings(args)
        except SettingsError as error:
            print(error, file=sys.stderr)
            return 1
        return supervise(settings, _serve, files=[file], started_line=_STARTED, ready_fd=args.ready_fd)


def _serve(settings: "TorchServeSettings", slot: "ProcessSlot") -> int:
    """This runs in the server's process."""
    from app.hosting.listeners import serve_until_stopped
    from app.main import App
    from app.supervision.plan import STARTED
    from workers.errors import ServingError

    app = App(settings, slot)

    async def tell_when_started() -> None:
        with contextlib.suppress(ServingError):  # It was stopped first.
            await app.state.server.registry.wait_started()
            slot.tell(STARTED)

    def opened() -> None:
        log.info("Serving inference on %s", settings.inference_address)
        app.state.server.spawn("announce", tell_when_started)

    if not slot.index:
        _report(settings)
    return serve_until_stopped(app, settings, slot, opened)


def _settings(args: argparse.Namespace) -> "TorchServeSettings":
    from app.config.settings import SettingsError
    from app.config.state import default_state_dir
    from app.config.torchserve.load import load_properties

    flags = {key: value for key in _PROPERTY_FLAGS if (value := getattr(args, key))}
    if args.models:
        flags["load_models"] = ",".join(args.models)
    if args.disable_token_auth:
        flags["disable_token_authorization"] = "true"
    if args.enable_model_api:
        flags["enable_model_api"] = "true"
    if args.no_config_snapshots:
        flags["snapshots"] = "false"
    file = os.environ.get("TS_CONFIG_FILE") or args.ts_config
    settings = load_properties(
        Path(file) if file else None, flags=flags, restore=not args.no_config_snapshots
    )
    if settings.model_store is None:
        raise SettingsError("Give the model store with --model-store, or as model_store in config.properties")
    for key, folder in ("model_store", settings.model_store), ("workflow_store", settings.workflow_store):
        if folder and not folder.is_dir():
            raise SettingsError(f"{key} {folder} is not a folder")
    state = settings.state_dir or default_state_dir(settings.model_store, settings.inference_address)
    return settings.model_copy(update={"state_dir": state})


def _report(settings: "TorchServeSettings") -> None:
    from app.hosting.logs import configure_logging

    configure_logging(settings)
    if settings.restored_from:
        log.info("Restoring the snapshot %s; --ncs or --ts-config starts afresh", settings.restored_from)
    if settings.no_effect:
        log.info("These keys have no effect here: %s", ", ".join(settings.no_effect))
    for warning in settings.warnings:
        log.warning("%s", warning)
