"""Thread or process. A thread is for code that keeps to `allowed.py` and breaks no rule here.

When in doubt we choose the process, since a wrong answer is worse than extra memory.
Each reason completes the sentence "It runs in a process because ...".
"""

import ast
import os
import pickle
import re
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from workers.errors import InvalidModel
from workers.placement import allowed
from workers.placement.devices import Hardware
from workers.placement.scan import ScannedCode
from workers.placement.source import IMPORT_CLASS, IMPORTERS, Use, text_of
from workers.spec import ModelSpec


class Placement(NamedTuple):
    isolation: Literal["thread", "process"]
    reason: str

    @property
    def in_server(self) -> bool:
        return self.isolation == "thread"


def place(
    spec: ModelSpec, source: ScannedCode, device: str, hardware: Hardware, *, own_cwd: bool
) -> Placement:
    """Where a model starts. `own_cwd` says whether a thread can have its own working directory here."""
    setting, needed = next(_settings_reasons(spec, device, hardware), ("", ""))
    if spec.isolation == "thread" and needed:
        raise InvalidModel(
            f"Model {spec.label} cannot have both isolation = thread and {setting}: "
            f"it needs a process because {needed}"
        )
    if spec.isolation != "auto":
        return Placement(spec.isolation, f"its isolation is set to {spec.isolation}")
    if not needed and hardware.gpus_present:
        needed = "it runs on the CPU, and must not see this machine's GPUs"
    if reason := needed or next(_source_reasons(spec, source, own_cwd), ""):
        return Placement("process", reason)
    return Placement("thread", "nothing about it needs a process")


# 1. Its device or its settings need one.


def _settings_reasons(spec: ModelSpec, device: str, hardware: Hardware) -> Iterator[tuple[str, str]]:
    """Each with the name of the setting."""
    if spec.command:
        yield "an engine's command", f"it is served by the engine {spec.command.program}"
    if device != "cpu":
        yield f"device = {spec.device}", f"its device is {device.partition(':')[0]}"
    if spec.device_ids and spec.device == "auto" and hardware.gpus:
        yield "device_ids", "it chooses its GPUs"
    if spec.site_dirs:
        yield "install_py_dep_per_model", "it has its own requirements"
    if spec.hidden_env:
        yield "blacklist_env_vars", "blacklist_env_vars hides variables from it"
    if spec.ranks:
        yield "parallelType", "it is a group of torchrun ranks"
    if spec.parallel_type == "custom":
        yield "parallelType", "it starts ranks of its own"
    if spec.preprocess_workers:
        yield "preprocess_workers", "it forks helpers for preprocess"
    if spec.recycle_above_mb:
        yield "recycle_above_mb", "it is recycled by its memory, which only a process has to itself"


SLEEPS = "it may sleep, and only a process is sure to give all its memory back"


# 2. Its source wants the process to itself.


def _named(pattern: str) -> Callable[[Use], bool]:
    regex = re.compile(rf"({pattern})(\..*)?")
    return lambda use: regex.fullmatch(use.name) is not None


def _while_serving(pattern: str) -> Callable[[Use], bool]:
    return lambda use: use.while_serving and _named(pattern)(use)


def _passes(use: Use, keyword: str, harmless: str) -> bool:
    keywords = use.call.keywords if use.call else []
    return any(item.arg == keyword and text_of(item.value) != harmless for item in keywords)


def _forces(use: Use) -> bool:
    return _passes(use, "force", harmless="False")


_OWN_FOLDER = re.compile(
    r"(str\()?("
    r"(os\.path\.(abspath|realpath)\()?os\.path\.dirname\((os\.path\.(abspath|realpath)\()?__file__"
    r"|(pathlib\.)?Path\(__file__\)(\.resolve\(\))?\.parent(\.resolve\(\))?"
    r"|(self\.)?model_dir|[\w.]+(\.get\(|\[)'model_dir'\]?|os\.getcwd\(|'\./?'"
    r")\)*"
)


def _edits_sys_path(use: Use) -> bool:
    if use.call and use.call.args and use.name in ("sys.path.append", "sys.path.insert"):
        return not _OWN_FOLDER.fullmatch(text_of(use.call.args[-1]))
    return _named(r"sys\.path\.(extend|remove|pop|clear)|site\.addsitedir")(use)


_SEEDS = (
    r"torch\.([\w.]+\.)?(manual_seed\w*|seed\w*|set_rng_state\w*|fork_rng|default_generator)"
    r"|(numpy\.)?random\.(seed|set_?state|set_bit_generator|mtrand|_inst)|.*\b(set_seed|seed_everything)"
)
# Grad mode, autocast, the current GPU and the number of threads are kept for each thread.
_TORCH_SWITCHES = (
    r"torch\.([a-z_]\w*\.)*(?!(set_grad_enabled|enable_grad|set_num_threads|set_device|set_autocast\w+)\b)"
    r"((set|enable|disable)_\w+|use_deterministic_algorithms|detect_anomaly|sdpa_kernel|fuser"
    r"|(add_|clear_)?safe_globals|register_package|check_sparse_tensor_invariants)"
    r"|torch\.(library\.\w+|distributed\.init_\w+)"
)
_ASKS_ONLY = re.compile(r"(is|has|get|can)_\w+|\w*version|\w+_enabled")


def _switches_a_backend(use: Use) -> bool:
    is_call = use.call is not None and use.name.startswith("torch.backends.")
    return is_call and not _ASKS_ONLY.fullmatch(use.name.rpartition(".")[2])


def _unpickles(use: Use) -> bool:
    """A pickle may import any library and run any code, and the source shows neither."""
    if _named(r"(pickle|cloudpickle|dill|joblib)\._?(loads?|Unpickler)|torch\.package")(use):
        return True
    if use.name.startswith("yaml."):
        return _named(r"yaml\.(unsafe_load\w*|C?(Unsafe)?Loader)")(use)
    return _passes(use, "weights_only", harmless="True") or _passes(use, "allow_pickle", harmless="False")


_SOURCE_RULES: list[tuple[str, Callable[[Use], bool]]] = [
    ("writes os.environ", lambda use: use.written and use.name == "os.environ"),
    ("writes os.environ", _named(r"os\.environ\.(update|setdefault|pop|popitem|clear)|os\.(put|unset)env")),
    ("writes os.environ", _named(r"dotenv\.load_dotenv")),
    ("edits sys.path", _edits_sys_path),
    ("uses signals", _named(r"signal\.(signal|alarm|setitimer|raise_signal)|os\.kill(pg)?")),
    ("forks", _named(r"os\.fork(pty)?|(torch\.)?multiprocessing\.(?!cpu_count)\w+|.*\.ProcessPoolExecutor")),
    ("forks", lambda use: use.name.endswith(".DataLoader") and _passes(use, "num_workers", harmless="0")),
    ("can end the process", _named(r"os\.(_exit|abort|exec\w+)")),
    (
        "calls native code",
        _named(r"ctypes|cffi|torch\.(ops|classes)\.load_library|torch\.utils\.cpp_extension"),
    ),
    ("changes the whole process", _named(r"os\.(chdir|umask|nice)|resource\.setrlimit|sys\.set\w+")),
    ("reconfigures logging", _named(r"logging\.(config|disable)")),
    ("reconfigures logging", lambda use: _while_serving("logging.basicConfig")(use) and _forces(use)),
    ("seeds a shared generator", _named(_SEEDS)),
    ("changes the warning filters", _named(r"warnings\.(\w*filter\w*|\w+_?warnings)")),
    ("changes torch for every thread", _named(_TORCH_SWITCHES)),
    ("changes torch for every thread", _switches_a_backend),
    ("unpickles", _unpickles),
    ("hides what it uses behind `import *`", _named(r"(os|sys|signal|importlib|multiprocessing|torch)\.\*")),
    ("uses torch.hub", _named(r"torch\.hub")),
    ("uses torch.compile", _named(r"torch\.compile")),
    ("imports dynamically while serving", _while_serving(r"importlib|__import__|sys\.(path|modules)")),
    ("imports dynamically while serving", _while_serving(IMPORT_CLASS)),
    # A thread keeps the model's classes out of pickle's sight, and finding that out would cost a request.
    ("pickles while serving", _while_serving(r"pickle\.(dumps?|Pickler)")),
    ("loads a model while serving", _while_serving(r".*\.from_pretrained")),
]


def _source_reasons(spec: ModelSpec, source: ScannedCode, own_cwd: bool) -> Iterator[str]:
    if not source.own_handler:
        yield "its handler is not in its archive, so threads would share it"
    for name in source.shadowing:
        yield f"its module {name!r} is named like one of the server's"
    for file in source.unreadable:
        yield f"its {file} is native code, or too large to check"
    if spec.yaml_config.get("pt2"):
        yield "it is compiled with torch.compile"
    if spec.trust_pickle:
        yield "trustPickle lets its checkpoint import any library and run any code"
    for use in source.uses:
        yield from (
            f"it {does} ({use.name} at {use.where})" for does, matches in _SOURCE_RULES if matches(use)
        )
        if use.name == "asyncio.get_event_loop" and use.while_serving and not spec.async_handler:
            yield f"{EVENT_LOOP} ({use.name} at {use.where})"
        if use.written and use.name.partition(".")[0] not in source.names:
            yield f"it changes a shared module ({use.name} at {use.where})"
        if not own_cwd and use.while_serving and _needs_working_directory(use, source):
            yield f"{RELATIVE_PATH} ({use.name} at {use.where})"
    # Last, since the rules above can say more exactly what is wrong.
    for use in source.uses:
        if use.name.partition(".")[0] not in source.names and not allowed.may_use(use.name):
            yield f"it uses {use.name} (at {use.where}), which is not known to be safe in a thread"
        if use.name in IMPORTERS and not use.imported:
            yield f"it imports a module whose full name is not in its source ({use.name} at {use.where})"
    for module, where in source.libraries.items():
        if not allowed.may_import(module):
            yield f"it imports {module} (at {where}), which is not known to be safe in a thread"


def _needs_working_directory(use: Use, source: ScannedCode) -> bool:
    first = use.call.args[0] if use.call and use.call.args else None
    if isinstance(first, ast.Constant) and isinstance(first.value, str):
        if use.name == "open":  # Found only when it runs, this would cost a request.
            return not os.path.isabs(first.value)
        return first.value == "." or os.path.normpath(first.value).partition("/")[0] in source.top_level_files
    return use.name in ("os.getcwd", "pathlib.Path.cwd")


# 3. It cannot load in a thread just now. These hold for one worker, not for the model.

AFTER_HUNG_LOAD = "an earlier load hung in a thread, and may hold import locks"
LOAD_LOCK_BUSY = "another model was taking long to load, and loads in threads take turns"
DISTURBS_OTHERS = "its loader changes torch's default dtype for every thread, and others were serving"


def load_disturbs_others(source: ScannedCode) -> bool:
    return "transformers" in source.imports or any(
        use.name.endswith(".from_pretrained") for use in source.uses
    )


# 4. It failed in a way that only a thread causes.

RELATIVE_PATH = "it uses a relative path while serving, and threads here share one working directory"
EVENT_LOOP = "it expects an event loop, which only a main thread is given"
CHANGED_THE_PROCESS = "its load changed something that all threads share"
FAILED_AGAIN = "its code had loaded in a thread before, and then failed to"
LATE_IMPORT = "it imported one of its modules late, while another model was loading"


class NeedsProcess(BaseException):
    """Stops a thread before it gets a wrong result. Not an Exception, so that handlers let it pass."""


def thread_only_reason(error: BaseException | None, spec: ModelSpec, source: ScannedCode) -> str:
    """Why a process would not have met this error or one behind it; empty if it would have."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        text = str(error.args[0]) if error.args and isinstance(error.args[0], str) else ""
        if isinstance(error, NeedsProcess):
            return text
        if isinstance(error, ValueError | RuntimeError) and "only works in main thread" in text:
            return "it uses signals, which only work in a main thread"
        if isinstance(error, RuntimeError) and "no current event loop" in text:
            return EVENT_LOOP
        if isinstance(error, ModuleNotFoundError) and error.name in source.names:
            return f"it looked for its own module {error.name!r} where a thread does not keep it"
        if isinstance(error, pickle.PicklingError) and any(f"'{name}" in text for name in source.names):
            return "it pickles its own classes, which a thread keeps out of pickle's sight"
        if isinstance(error, FileNotFoundError) and is_own_relative_path(error.filename, spec):
            return RELATIVE_PATH
        error = error.__cause__ or error.__context__
    return ""


def is_own_relative_path(path: object, spec: ModelSpec) -> bool:
    return isinstance(path, str) and not os.path.isabs(path) and os.path.exists(spec.model_dir / path)


# 5. It misbehaved in a thread.

WOULD_NOT_STOP = "its threads would not stop when they ran out of time"
STALLED = "it stalled the server by holding the GIL"
HOGGED = "its Python code keeps the GIL busy, which slows every other worker"
CRASHED = "it was running when the server crashed"
