"""The rules for thread or process, as tables."""

import pickle
from pathlib import Path

import pytest

from workers.errors import InvalidModel
from workers.placement.devices import Hardware
from workers.placement.rules import place, thread_only_reason
from workers.placement.scan import MAX_SOURCE_BYTES, read_source
from workers.spec import ModelSpec

ROOT = Path(__file__).parents[3]
IMPORTS = "import importlib, json, logging, os, pickle, random, signal, sys, time, torch\n"
IMPORT_CLASS = "from ts.handler_utils.utils import import_class\n"
FORKS = "import os\nos.fork()"


def serving(statement):
    return f"def handle(data, context):\n    {statement}"


def loading(statement):
    return f"class H:\n    def initialize(self, context):\n        {statement}\n    def handle(s, d, c): pass"


@pytest.fixture
def placed(tmp_path):
    def placed(
        code="", files=None, *, device="cpu", gpus=False, own_cwd=True, handler="handler.py", **options
    ):
        for name, text in {"handler.py": IMPORTS + code, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        spec = ModelSpec(name="m", model_dir=tmp_path, handler=handler, **options)
        return place(spec, read_source(spec), device, Hardware(2, gpus_present=gpus), own_cwd=own_cwd)

    return placed


@pytest.mark.parametrize(
    "code",
    [
        "",
        "level = os.environ.get('A', os.environ['B'])",
        "logging.basicConfig(level=logging.INFO)",
        "sys.path.append(os.path.dirname(os.path.abspath(__file__)))",
        "import multiprocessing\ncores = multiprocessing.cpu_count()",
        "try:\n    import not_installed\nexcept ImportError:\n    not_installed = None",
        "import numpy as np, PIL.Image, pydantic, relight, safetensors.torch, torchvision",
        "from threading import Lock\nlock = Lock()",
        "from contextlib import nullcontext\nwith nullcontext(): print('a', file=sys.stderr)",
        "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import onnx",
        "if __name__ == '__main__':\n    import argparse\n    argparse.ArgumentParser().parse_args()",
        "def forward(self, input):\n    return self.model.eval()(input)",
        "torch.set_num_threads(1)\ntorch.set_grad_enabled(False)",
        "torch.utils.data.DataLoader([], num_workers=0)",
        "# os._exit(1)\nnote = 'os.fork()'",
        "def broken(:",
        loading("sys.path.insert(0, context.system_properties.get('model_dir'))"),
        loading("importlib.import_module('model'); torch.load('a.pt'); torch.Generator().manual_seed(0)"),
        "import numpy as np\nnp.random.default_rng(0), random.Random(0).seed(1), np.load('a.npy')",
        "torch.backends.mps.is_available(), torch.backends.mkldnn.enabled, torch.enable_grad()",
        "import model, warnings\nsetattr(model, 'a', 1), warnings.warn('old')",
        IMPORT_CLASS + loading("import_class('model.Net'); import_class('torch.nn.Linear')"),
        loading("open('train.csv'); importlib.util.find_spec('onnx')"),
        loading("self.model = torch.jit.load(os.path.join(self.folder, self.file))"),
        serving("time.sleep(1); sys.exit(1); print(json.dumps(open('labels.txt').read()))"),
        serving("import model; torch.load(data, weights_only=True)"),
        "if __name__ == '__main__':\n    os.environ['A'] = '1'\n    sys.path.append('..')",
    ],
)
def test_a_plain_handler_stays_in_a_thread(placed, code):
    files = {"labels.txt": "", "model.py": "", "train.py": FORKS}
    assert placed(code, files) == ("thread", "nothing about it needs a process")


@pytest.mark.parametrize("folder", ["app/example", "examples/digits"])
def test_the_example_handlers_stay_in_threads(folder):
    spec = ModelSpec(name="m", model_dir=ROOT / folder, handler="handler.py")
    assert place(spec, read_source(spec), "cpu", Hardware(2), own_cwd=False).isolation == "thread"


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("os.environ['A'] = '1'", "writes os.environ (os.environ at handler.py:2)"),
        ("os.environ |= {}", "writes os.environ"),
        ("from os import environ as env\nenv.setdefault('A', '1')", "writes os.environ"),
        ("from os import environ\nenviron |= {'A': '1'}", "writes os.environ"),
        ("from os import *\nenviron['A'] = '1'", "import *"),
        ("env = os.environ\nenv['A'] = '1'", "writes os.environ"),
        ("if __name__ == '__main__':\n    pass\nelse:\n    os.putenv('A', '1')", "writes os.environ"),
        ("sys.path.append('/opt/lib')", "edits sys.path"),
        ("sys.path.insert(0, os.path.dirname(os.path.dirname(__file__)))", "edits sys.path"),
        ("sys.path += ['/opt/lib']", "changes a shared module"),
        ("signal.alarm(1)", "uses signals"),
        ("os.fork()", "forks"),
        ("import multiprocessing as mp\nmp.Pool()", "forks"),
        ("from concurrent.futures import ProcessPoolExecutor\nProcessPoolExecutor()", "forks"),
        ("torch.utils.data.DataLoader([], num_workers=2)", "forks"),
        (serving("os._exit(1)"), "can end the process"),
        (serving("os.abort()"), "can end the process"),
        ("import ctypes\nctypes.CDLL('a.so')", "calls native code"),
        ("os.chdir('..')", "changes the whole process"),
        ("logging.disable()", "reconfigures logging"),
        ("torch.set_default_dtype(torch.float64)", "changes torch for every thread"),
        ("torch.set_num_interop_threads(1)", "changes torch for every thread"),
        ("torch.backends.cudnn.benchmark = True", "changes a shared module"),
        (loading("torch.hub.load('a', 'b')"), "uses torch.hub"),
        (loading("torch.compile(self)"), "uses torch.compile"),
        (serving("importlib.import_module(data)"), "imports dynamically while serving"),
        ("def far(): __import__('a')\ndef near(): far()\n" + serving("near()"), "imports dynamically"),
        (serving("pickle.loads(data)"), "unpickles"),
        (loading("pickle.Unpickler(self.file).load()"), "unpickles"),
        (loading("torch.load('a.pt', weights_only=False)"), "unpickles"),
        ("import numpy as np\nnp.load('a.npy', allow_pickle=True)", "unpickles"),
        ("import yaml\nyaml.load('a', yaml.UnsafeLoader)", "unpickles"),
        (loading("torch.manual_seed(0)"), "seeds a shared generator"),
        ("torch.random.set_rng_state(None)", "seeds a shared generator"),
        ("from numpy.random import seed\nseed(0)", "seeds a shared generator"),
        ("import warnings\nwarnings.simplefilter('error')", "changes the warning filters"),
        ("from warnings import filterwarnings as f\nf('ignore')", "changes the warning filters"),
        ("torch.backends.mkldnn.set_flags(False)", "changes torch for every thread"),
        (serving("with torch.backends.mkldnn.flags(False): pass"), "changes torch for every thread"),
        ("torch.autograd.set_detect_anomaly(True)", "changes torch for every thread"),
        ("torch.jit.enable_onednn_fusion(True)", "changes torch for every thread"),
        ("torch.serialization.add_safe_globals([])", "changes torch for every thread"),
        ("setattr(torch.nn.functional, 'relu', abs)", "changes a shared module"),
        ("vars(json).update(loads=None)", "changes a shared module"),
        ("json.__dict__.update(loads=None)", "changes a shared module"),
        ("from transformers import AutoModel as M\n" + serving("M.from_pretrained('.')"), "loads a model"),
        (serving("random.seed(0)"), "seeds a shared generator"),
        ("try:\n    import onnx\nexcept ImportError:\n    pass", "it imports onnx (at handler.py:3)"),
        ("from prometheus_client import Counter", "it imports prometheus_client"),
        (serving("import subprocess"), "it imports subprocess"),
        ("import atexit", "it imports atexit"),
        ("import argparse", "it imports argparse"),
        ("from concurrent.futures import ThreadPoolExecutor", "it imports concurrent"),
        (loading("importlib.import_module('onnx.checker')"), "it imports onnx"),
        (loading("__import__(context.name)"), "whose full name is not in its source"),
        (loading("importlib.import_module('.a', 'pkg')"), "whose full name is not in its source"),
        (loading("__import__('pkg', fromlist=['a'])"), "whose full name is not in its source"),
        (IMPORT_CLASS + loading("import_class(context.name)"), "whose full name is not in its source"),
        (IMPORT_CLASS + loading("import_class('a.A', 'pkg')"), "whose full name is not in its source"),
        (IMPORT_CLASS + loading("import_class('prometheus_client.Counter')"), "it imports prometheus_client"),
        (IMPORT_CLASS + serving("import_class('model.Net')"), "imports dynamically while serving"),
        (loading("importlib.util.spec_from_file_location('a', 'a.py')"), "it uses importlib.util.spec_from"),
        (serving("os.getpid()"), "it uses os.getpid (at handler.py:3)"),
        (serving("os.system('ls')"), "it uses os.system"),
        ("getattr(os, 'fork')", "it uses os "),
        ("import threading\nclass Refresher(threading.Thread): pass", "it uses threading.Thread"),
        ("from threading import Timer as T\nT(1, print)", "it uses threading.Timer"),
        (
            "from contextlib import redirect_stdout as quiet\nquiet(None)",
            "it uses contextlib.redirect_stdout",
        ),
        ("sys.stdout.reconfigure(encoding='ascii')", "it uses sys.stdout.reconfigure"),
        ("folder = sys.argv[1]", "it uses sys.argv"),
        ("logging.getLogger().addHandler(logging.FileHandler('a'))", "it uses logging.FileHandler"),
        ("import csv\ncsv.field_size_limit(10)", "it uses csv.field_size_limit"),
        ("import yaml\nyaml.SafeLoader.add_constructor('a', abs)", "it uses yaml.SafeLoader.add_constructor"),
        ("exec('import onnx')", "it uses exec"),
        ("import numpy as np\nnp.set_printoptions(precision=2)", "it uses numpy.set_printoptions"),
    ],
)
def test_source_that_wants_the_process_to_itself_gets_one(placed, code, reason):
    placement = placed(code)
    assert placement.isolation == "process" and reason in placement.reason


@pytest.mark.parametrize(
    ("code", "files", "reason"),
    [
        ("import pkg.a", {"pkg/a.py": "from . import b", "pkg/b.py": FORKS}, "pkg/b.py:2"),
        ("name = 'plugin'", {"plugin.py": FORKS}, "plugin.py:2"),
        ("importlib.import_module('pkg.a')", {"pkg/a.py": FORKS}, "pkg/a.py:2"),
        ("__import__('pkg.a')", {"pkg/__init__.py": FORKS, "pkg/a.py": ""}, "pkg/__init__.py:2"),
        (IMPORT_CLASS + "import_class('plugin.Net')", {"plugin.py": FORKS}, "plugin.py:2"),
        ("from pkg import *", {"pkg/__init__.py": "__all__ = ['a']", "pkg/a.py": FORKS}, "pkg/a.py:2"),
        ("import queue", {"queue.py": ""}, "'queue' is named like one of the server's"),
        ("import app", {"app.py": ""}, "'app' is named like one of the server's"),
        ("import yaml", {"yaml/__init__.py": ""}, "'yaml' is named like one of the server's"),
        ("import workers.x", {"workers/x.py": ""}, "'workers' is named like one of the server's"),
        ("import fast", {"fast.so": ""}, "fast.so is native code"),
        ("import table", {"table.py": "#" * MAX_SOURCE_BYTES}, "too large to check"),
    ],
    ids=range(12),
)
def test_the_modules_that_a_handler_imports_count_too(placed, code, files, reason):
    placement = placed(code, files)
    assert placement.isolation == "process" and reason in placement.reason


@pytest.mark.parametrize(
    "statement", ["open('./labels.txt')", "open('new.txt', 'w')", "os.listdir('.')", "os.getcwd()"]
)
def test_a_relative_path_needs_a_process_only_while_serving_in_a_shared_directory(placed, statement):
    files = {"labels.txt": ""}
    assert "relative path" in placed(serving(statement), files, own_cwd=False).reason
    assert placed(serving(statement), files, own_cwd=True).isolation == "thread"
    assert placed(loading(statement), files, own_cwd=False).isolation == "thread"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"device": "cuda:1"}, "its device is cuda"),
        ({"device": "mps"}, "its device is mps"),
        ({"site_dirs": (Path("/deps"),)}, "its own requirements"),
        ({"hidden_env": "SECRET"}, "blacklist_env_vars"),
        ({"parallel_type": "tp", "parallel_level": 2}, "torchrun"),
        ({"recycle_above_mb": 1}, "memory"),
    ],
)
def test_a_setting_that_needs_a_process_gets_one_and_refuses_an_explicit_thread(placed, options, reason):
    placement = placed(**options)
    assert placement.isolation == "process" and reason in placement.reason
    with pytest.raises(InvalidModel, match=f"both isolation = thread and .*{reason}"):
        placed(isolation="thread", **options)


def test_a_choice_of_gpus_is_refused_with_a_thread_which_would_ignore_it(tmp_path):
    spec = ModelSpec(name="m", model_dir=tmp_path, handler="h.py", isolation="thread", device_ids=(1,))
    with pytest.raises(InvalidModel, match="isolation = thread and device_ids"):
        place(spec, read_source(spec), "cpu", Hardware(2, gpus=2), own_cwd=False)
    assert place(spec, read_source(spec), "cpu", Hardware(2), own_cwd=False).in_server


def test_a_cpu_model_is_kept_from_a_machines_gpus(placed):
    assert placed(gpus=True) == ("process", "it runs on the CPU, and must not see this machine's GPUs")


def test_a_built_in_handler_is_a_thread_and_an_installed_one_is_not(placed):
    assert placed(handler="image_classifier").isolation == "thread"
    assert "trustPickle" in placed(handler="image_classifier", trust_pickle=True).reason
    assert "not in its archive" in placed(handler="json.tool").reason


def test_an_explicit_isolation_overrules_the_source(placed):
    assert placed("os.fork()", isolation="thread").isolation == "thread"
    assert placed(isolation="process").isolation == "process"


def caused_by(error):
    wrapper = RuntimeError("could not load")
    wrapper.__cause__ = error
    return wrapper


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (ValueError("signal only works in main thread of the main interpreter"), "signals"),
        (RuntimeError("There is no current event loop in thread 'worker'."), "event loop"),
        (ModuleNotFoundError(name="model"), "its own module 'model'"),
        (caused_by(ModuleNotFoundError(name="model")), "its own module 'model'"),
        (pickle.PicklingError("Can't pickle <class 'model.Net'>"), "pickles its own classes"),
        (FileNotFoundError(2, "No such file", "model.py"), "relative path"),
        (FileNotFoundError(2, "No such file", "absent.txt"), ""),
        (ModuleNotFoundError(name="absent"), ""),
        (ValueError(), ""),
    ],
)
def test_only_an_error_that_a_process_would_not_meet_moves_a_model(tmp_path, error, reason):
    (tmp_path / "model.py").touch()
    spec = ModelSpec(name="m", model_dir=tmp_path, handler="model.py")
    found = thread_only_reason(error, spec, read_source(spec))
    assert reason in found and bool(found) == bool(reason)
