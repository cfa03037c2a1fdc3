"""What a handler may import and still share the server's process. Anything else gets a process of its own.

A module is here only if using it keeps nothing between calls that one model could see of another's, starts no
thread or program, and does not depend on which process it is in. `rules.py` has the exceptions within these.
"""

import re

# Together with their submodules.
WHOLE = frozenset(
    """
    __future__ abc array ast base64 binascii bisect bz2 calendar cmath codecs collections colorsys
    configparser copy csv dataclasses datetime decimal difflib email enum errno fnmatch fractions functools
    glob graphlib gzip hashlib heapq hmac html inspect io ipaddress itertools json keyword lzma math numbers
    operator pathlib pickle platform pprint queue random re reprlib secrets shlex shutil stat statistics
    string struct tarfile textwrap time timeit tomllib traceback types typing unicodedata uuid wave weakref
    xml zipfile zlib zoneinfo

    annotated_types numpy onnxruntime orjson PIL pydantic pydantic_core safetensors starlette torch
    torchvision typing_extensions yaml

    relight ts
    """.split()  # noqa: SIM905
)

# Modules that are safe to import, with the attributes that are safe to use.
_PARTS = {
    "asyncio": r"(?!subprocess|create_subprocess|set_|get_event_loop_policy|get_child_watcher)\w+",
    "contextlib": r"(?!redirect_std|chdir)\w+",
    "gc": r"collect",
    "http": r"HTTP\w+",
    "importlib": r"import_module|invalidate_caches|util\.find_spec|metadata|resources",
    "logging": r"getLogger|basicConfig|Logger|getLevelName"
    r"|debug|info|warn(ing)?|error|exception|critical|[A-Z]+",
    "mimetypes": r"guess_\w+",
    "multiprocessing": r"cpu_count",
    "os": r"path|environ|getenv|sep|pathsep|linesep|devnull|name|curdir|pardir|PathLike|fs\w+|[A-Z]_[A-Z]+"
    r"|getcwd|listdir|scandir|walk|l?stat|access|readlink|makedirs|mkdir|remove|unlink|rmdir|rename|replace"
    r"|cpu_count|sched_get\w+|urandom",
    "signal": r"SIG[A-Z0-9]+",
    "sys": r"exit|exc_info|exception|path|platform|version\w*|maxsize|float_info|byteorder|getsizeof|intern"
    r"|std(out|err)(?=$|\.(write|flush)$)",
    "tempfile": r"gettempdir|mk[sd]temp|\w*Temporary\w+",
    "threading": r"R?Lock|Event|Condition|(Bounded)?Semaphore|local|current_thread|get_ident",
    "urllib": r"parse|error|request\.(urlopen|urlretrieve|Request)",
    "warnings": r"warn",
}
_PART_OF = {module: re.compile(rf"{module}\.({parts})(\..*)?") for module, parts in _PARTS.items()}

# Within the modules above.
_NEVER = re.compile(
    r"(eval|exec|input|breakpoint|time\.tzset|codecs\.register\w*|shutil\.register\w+"
    r"|numpy\.(set\w+|ctypeslib)|PIL\.Image\.register\w+"
    r"|yaml\.(\w+\.)?add_\w+|(torchvision|onnxruntime)\.set_\w+"
    r"|csv\.(field_size_limit|\w*register_dialect)|calendar\.setfirstweekday|zoneinfo\.reset_tzpath"
    r"|xml\.[\w.]+\.register_namespace|email\.charset\.add_\w+"
    r"|torch\.(multiprocessing|distributed|profiler|_dynamo|_inductor|_C|set_printoptions|utils\.tensorboard)"
    r"|torch\.(nn\.modules\.module|optim\.optimizer)\.register\w+"
    r"|ts\.handler_utils\.(micro_batching|distributed))(\..*)?"
)


def may_import(module: str) -> bool:
    top = module.partition(".")[0]
    return top in WHOLE or top in _PARTS


def may_use(name: str) -> bool:
    """`name` is in full, such as `os.path.join`. A module that is not listed is judged by `may_import`."""
    part = _PART_OF.get(name.partition(".")[0])
    return not _NEVER.fullmatch(name) and (part is None or part.fullmatch(name) is not None)
