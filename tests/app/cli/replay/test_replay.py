"""`relight replay`, as a user runs it, beside the server whose failures it replays."""

import os
import pty
import signal
import subprocess

import psutil
import pytest

from app.failures.store import KeptRow, Limits, Repeats, Store
from tests.app.cli.commands import RELIGHT, relight, write
from tests.support.server import TIMEOUT_S, is_gone, wait_for

slow = pytest.mark.slow

GUARDED = """
    import relight

    def predict(text: str, request: relight.Request):
        if request.headers.get("authorization") != "mine":
            raise relight.HTTPError(401, "who?")
        return "let in"
"""


def command(failed, *args):
    return [RELIGHT, "replay", *args, "--state-dir", failed.state]


def debug(failed, name, typed):
    arguments = command(failed, failed.ids[name], "--pdb")
    return subprocess.run(arguments, input=typed, capture_output=True, text=True, timeout=TIMEOUT_S)


def altered(failed, name, folder, **changes):
    """A state folder with that one failure, as another machine would have stored it."""
    store = Store(failed.state)
    failure, kept = store.get(failed.ids[name]), store.kept(failed.ids[name])
    origin = failure.origin.model_copy(update={"device": changes.pop("ran_on", "cpu")})
    failure.versions |= changes.pop("versions", {})
    origin.settings = origin.settings | changes
    row = KeptRow(failure.time, kept.to_bytes(), failure.message, failure.traceback)
    Store(folder).add(
        [Repeats(failure.model_copy(update={"origin": origin}), (), [row])], Limits(3600, 2**20)
    )
    return failure.id, "--state-dir", folder


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("raise", "ValueError: cannot read raise \\x1b[2J"),
        ("hang", "no answer within responseTimeout (1 s) (at handler.py:9)"),
        ("segfault", "SIGSEGV"),
        pytest.param("stream", "streamed   50;", marks=slow),
        pytest.param("broken", "pip install absent_package", marks=slow),
        ("call", "The model fine/1.0 is loaded for its calls"),
    ],
    ids=lambda value: value.split()[0],
)
def test_a_failure_happens_again_and_the_server_notices_nothing(failed, name, said):
    def state():
        # The server tries the broken model's load again by itself.
        counts = {
            each.id: each.count for each in Store(failed.state).search().failures if each.kind != "load"
        }
        return counts, sorted(path for path in failed.state.rglob("*") if "journal" not in path.name)

    before = state()
    done = failed.relight("replay", failed.ids[name])
    assert done.returncode == 1 and "the same failure" in done.stdout, done
    assert said in done.stdout and "differ" not in done.stdout and "\x1b" not in done.stdout
    assert state() == before


def test_a_batch_goes_as_one_batch_in_its_order(failed):
    order = Store(failed.state).get(failed.ids["together"]).message
    done = failed.relight("replay", failed.ids["together"])
    assert done.returncode == 1 and len(order) == 5 and f"cause      RuntimeError: {order} " in done.stdout


def test_other_code_answers_a_request_that_is_found_by_the_clients_id(failed):
    done = failed.relight("replay", "the-hang", "--model", "fixed")
    assert done.returncode == 0 and 'answer     200 {"length": 4}' in done.stdout, done
    assert "The code differs" in done.stdout and "it lacks: header authorization" in done.stdout


@slow
def test_a_refusal_for_lack_of_a_credential_is_no_pass(failed, tmp_path):
    write(tmp_path, {"guarded.py": GUARDED})
    replay = "replay", failed.ids["raise"], "--model", tmp_path / "guarded.py"
    done = failed.relight(*replay)
    assert done.returncode == 2 and "--header" in done.stderr
    assert "200 let in" in failed.relight(*replay, "--header", "Authorization: mine").stdout


@slow
def test_another_failure_is_told_from_the_same(failed, tmp_path):
    (tmp_path / "other.py").write_text("def predict(text: str):\n    raise ValueError('elsewhere')\n")
    done = failed.relight("replay", failed.ids["raise"], "--model", tmp_path / "other.py")
    assert done.returncode == 1 and "another failure" in done.stdout


@pytest.mark.parametrize(
    ("name", "said"), [("nothing", "No failure has the id"), ("the-unkept", "keep_failed_requests")]
)
def test_what_cannot_be_tried_has_a_status_of_its_own(failed, name, said):
    done = failed.invoke(name)
    assert done.exit_code == 2 and said in done.stderr


def test_code_is_not_taken_from_a_temporary_folder_that_has_gone(failed, tmp_path):
    stored = altered(failed, "raise", tmp_path, url="/tmp/relight-models-gone/x", handler="flow.py:pre")
    done = failed.invoke(*stored)
    assert done.exit_code == 2 and "--model FOLDER/flow.py:pre" in done.stderr


@slow
def test_a_model_that_has_gone_or_that_calls_an_unknown_one_is_not_tried(failed, tmp_path):
    done = relight("replay", *altered(failed, "raise", tmp_path, url="/gone"), cwd=tmp_path)
    assert done.returncode == 2 and "/gone does not exist" in done.stderr and "--model PATH" in done.stderr
    calling = "replay", failed.ids["call"], "--state-dir", failed.state
    done = relight(*calling, cwd=tmp_path)
    assert done.returncode == 2 and "--with fine=PATH" in done.stderr
    assert relight(*calling, "--with", f"fine={failed.home}/fixed", cwd=tmp_path).returncode == 1


def test_a_failure_from_a_gpu_and_other_libraries_runs_on_what_is_here(failed, tmp_path):
    elsewhere = altered(
        failed, "raise", tmp_path, ran_on="cuda:7", device="cuda:7", versions={"numpy": "0.1"}
    )
    done = relight("replay", *elsewhere, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 1 and "It failed on cuda:7, and ran here on cpu" in done.stdout, done
    assert "The libraries differ: numpy" in done.stdout and "(was 0.1)" in done.stdout


def test_all_with_other_code_checks_only_that_models_failures(failed):
    done = failed.relight("replay", "--all", "--model", "faulty=fixed")
    assert done.returncode == 0 and done.stdout.endswith("\n4 passed, 0 failed.\n"), done
    assert done.stdout.count("of faulty/1.0") == 4 and "\x1b" not in done.stdout


@slow
def test_all_fails_if_any_does_and_counts_what_it_could_not_check(failed):
    done = failed.relight("replay", "--all")
    assert done.returncode == 1 and "0 passed, 9 failed, 1 not checked (no request kept)." in done.stdout, (
        done
    )
    assert done.stdout.count("the same failure") == 9
    assert failed.relight("replay", "--all", "--model", "unkept=fixed").returncode == 2
    assert "--model NAME=TARGET" in failed.relight("replay", "--all", "--model", "fixed").stderr


@pytest.mark.parametrize(
    ("name", "stop", "typed", "shown"),
    [
        ("raise", "handler.py:7, after ValueError", "p text[:5]", "'raise'"),
        # The session outlasts the model's timeout.
        ("hang", "stuck, at handler.py:9", "p time.sleep(1.5), length * 11", "(None, 44)"),
        ("segfault", "just before the line that crashed, handler.py:11", "p text, length", "('segfault', 8)"),
        pytest.param(
            "native", "just before the line that hung, handler.py:17", "p length", " 6\n", marks=slow
        ),
        pytest.param("wait", "stuck, at handler.py:7", "p word * 2", "'waitwait'", marks=slow),
        pytest.param("broken", "after ModuleNotFoundError", "p 6 * 7", "42", marks=slow),
    ],
    ids=["raise", "hang", "segfault", "native", "async", "load"],
)
def test_the_debugger_stops_at_the_line_with_the_handlers_locals(failed, name, stop, typed, shown):
    done = debug(failed, name, f"{typed}\n")
    assert done.returncode == 1 and stop in done.stdout and shown in done.stdout, done
    assert "It fails again" in done.stdout and "Traceback" not in done.stderr


@slow
def test_the_debugger_takes_a_terminal_and_ctrl_c_leaves_no_child(failed):
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    with subprocess.Popen(command(failed, failed.ids["hang"], "--pdb"), **streams) as replay:
        os.close(theirs)

        def read_until(text):
            seen = b""
            while text not in seen:
                seen += os.read(ours, 4096)

        try:
            read_until(b"(Pdb) ")
            os.write(ours, b"p text.upper()\n")
            read_until(b"'HANG'")
            children = psutil.Process(replay.pid).children(recursive=True)
        finally:
            replay.send_signal(signal.SIGINT)
        assert replay.wait(TIMEOUT_S) == 130 and children
    os.close(ours)
    wait_for(lambda: all(map(is_gone, children)), "its children to end")
