"""`relight replay`."""

import contextlib
import os
import shlex
import sys
import tempfile
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from app.cli import targets as shared
from app.cli.failures import StateDir, settings_here
from app.cli.output.terminal import fail

if TYPE_CHECKING:
    from app.cli.replay.exported import Exported
    from app.config.settings import ModelSettings


def replay(
    name: Annotated[
        str | None, Argument(help="A failure's id, a request's id, or an exported file.", metavar="[ID|FILE]")
    ] = None,
    every: Annotated[bool, Option("--all", help="Replay every kept failure, one line each.")] = False,
    model: Annotated[
        str | None, Option(help="Try this code: a target, as for serve.", metavar="[NAME=]TARGET")
    ] = None,
    pdb: Annotated[bool, Option("--pdb", help="Stop in the debugger at the line.")] = False,
    export: Annotated[
        Path | None, Option(help="Write a file that replays on another machine.", metavar="FILE")
    ] = None,
    without_model: Annotated[bool, Option("--without-model", help="Export no copy of the model.")] = False,
    test: Annotated[Path | None, Option(help="Write a pytest test for it.", metavar="FILE")] = None,
    force: Annotated[bool, Option("--force", "-f", help="Replace the FILE of --export or --test.")] = False,
    trust: Annotated[
        bool, Option("--trust", help="Run the code, and apply all the settings, that an exported file has.")
    ] = False,
    called: Annotated[
        list[str] | None, Option("--with", help="A model that the handler calls.", metavar="NAME=TARGET")
    ] = None,
    header: Annotated[
        list[str] | None,
        Option(help="Send this too, such as a key that was not kept.", metavar="'NAME: VALUE'"),
    ] = None,
    device: Annotated[str | None, Option(help="auto, cpu, cuda, cuda:N or mps.")] = None,
    response_timeout: Annotated[
        float | None, Option(help="In place of the model's own.", min=0.001, metavar="SECONDS")
    ] = None,
    install_requirements: Annotated[
        bool, Option("--install-requirements", help="Install the model's requirements.txt, apart from ours.")
    ] = False,
    state_dir: StateDir = None,
    config: shared.Config = None,
    verbose: Annotated[
        bool, Option("--verbose", "-v", help="Show the log, and what handlers print.")
    ] = False,
) -> None:
    """Run a failed request again. Exits with 1 if it fails, and with 2 if it cannot be tried."""
    if every == (name is not None):
        fail("Give either a failure's id, from `relight failures`, or --all", 2)
    given = {"--all": every, "--pdb": pdb, "--export": export, "--test": test}
    if len(chosen := [flag for flag, value in given.items() if value]) > 1:
        fail(f"{chosen[0]} does not go with {chosen[1]}", 2)
    if header and (export or test):
        fail(f"--header does not go with {chosen[0]}, which writes no credential", 2)
    if without_model and not export:
        fail("--without-model is for --export", 2)

    from app.cli.replay.actions import Actions
    from app.cli.replay.case import Case, NotTried
    from app.cli.replay.exported import Exported
    from app.cli.replay.target import Choices, Target
    from app.failures.crashes import open_store
    from app.failures.store import NotFound
    from app.failures.tables import StoreError
    from app.sources.opener import target_of

    settings = settings_here(config, state_dir)
    options = {"device": device, "response_timeout": response_timeout}
    choices = Choices(
        model=None if model is None else _declared(model, config),
        called=[_declared(each, config) for each in called or ()],
        options={key: value for key, value in options.items() if value},
        headers=list(map(_header, header or ())),
        install_requirements=install_requirements,
    )
    actions = Actions(settings, choices, verbose)
    assert settings.state_dir is not None
    try:
        with contextlib.ExitStack() as cleanup:
            source = ""
            if name is None:
                sys.exit(actions.replay_all())
            if not os.path.isfile(name):
                case, trust = Case.from_store(open_store(settings.state_dir), name), True
            else:
                case = (file := Exported.read(Path(name))).case
                if not (model or trust):
                    raise NotTried(_choose_code(file, [*chosen, *filter(None, [export, test])]))
                if not model and file.has_model:
                    if test:
                        raise NotTried("A test needs a model that stays: add --model PATH")
                    folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="relight-"))
                    case, source = file.trusted(Path(folder)), f"the copy in {name}"
            target = Target.of(case, choices, trusted=trust)
            if export:
                status = actions.export(case, target, export, with_model=not without_model, force=force)
            elif test:
                status = actions.write_test(case, target, test, force=force)
            else:
                status = actions.replay(case, target, source or target_of(target.declared), debug=pdb)
    except NotFound as error:
        fail(f"{error} in {settings.state_dir}, and no file has that name. See `relight failures`", 2)
    except (NotTried, StoreError) as error:
        fail(error, 2)
    except Exception:  # Python would exit with 1, which says that the model failed.
        fail(f"The replay itself broke off.\n{traceback.format_exc()}", 2)
    raise typer.Exit(status)


def _header(text: str) -> tuple[bytes, bytes]:
    name, colon, value = os.fsencode(text).partition(b":")
    if not (colon and name.strip()):
        fail("--header takes 'NAME: VALUE'", 2)
    return name.strip().lower(), value.strip()


def _declared(target: str, config: Path | None) -> "ModelSettings":
    from app.cli.replay.target import located

    settings = settings_here(config, None, [target])
    if len(settings.models) != 1:
        fail(f"{target} is a workflow; give the model of the node that failed", 2)
    url = settings.models[0].url
    return settings.models[0].model_copy(update={"url": url and located(url, settings.model_store)})


def _choose_code(file: "Exported", flags: list[object]) -> str:
    command = shlex.join(map(str, ["relight", "replay", file.file, *flags]))
    origin = file.case.origin
    named = f"what it names: {origin.settings.get('command') or origin.source!r:.300}"
    code = "the copy in the file" if file.has_model else named
    return (
        "Nothing was run, since a file can hold any code. Choose the code to replay it with:\n"
        f"  {command} --model PATH\n      runs your own copy of the model.\n"
        f"  {command} --trust\n      runs {code}, with all of the file's settings. "
        "Do this only if you trust whoever made it."
    )
