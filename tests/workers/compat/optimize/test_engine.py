"""OpenVINO answers as the model does, or else the model answers. test_guards.py has models that change."""

import copy
import io
import math
import os
import signal
import subprocess
import sys
import time
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.support.server import wait_for
from tests.workers.compat.optimize.test_guards import QUIET_CALLS, Ordinary, batches, report
from ts._optimize import optimizer as optimizer_module
from ts._optimize import precision
from ts._optimize.checks import FLOAT_NOISE, Judge
from ts._optimize.engines import compiled, int8, runtime
from ts._optimize.engines import converter as converter_module
from ts._optimize.engines.compiled import OPENVINO
from ts._optimize.engines.conversion import Conversion
from ts._optimize.engines.quantized import INT8
from ts._optimize.model import FastModel
from ts._optimize.optimizer import ON_TRIAL
from ts._optimize.own_model import speed_up_own_model
from ts._optimize.text import TextModel
from ts.torch_handler._loading import load_exported
from workers import host

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*torch.jit")]


class Around(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer or nn.Linear(128, 128)

    def forward(self, *args, **kwargs):
        return self.function(self.layer, *args, **kwargs)


@pytest.fixture
def answers(monkeypatch):
    """Each engine that has answered a call, in order."""
    engines, original = [], runtime.Engine.__call__

    def call(engine, arrays):
        outputs = original(engine, arrays)
        engines.extend([engine] * (outputs is not None))
        return outputs

    monkeypatch.setattr(runtime.Engine, "__call__", call)
    return engines


@pytest.fixture
def serve(converter, with_engines):
    """Gives what answers for a model once the checks have become rare, and its optimizer."""

    def serve(model, inputs, level="exact", **choices):
        fast = FastModel(optimizer := with_engines(level), model, channels_last=False, **choices)
        for x in inputs:
            fast(x)
        return fast, optimizer

    return serve


def assert_exact(fast, model, *args, **kwargs):
    with torch.inference_mode():
        Judge().compare(fast(*args, **kwargs), model(*args, **kwargs), FLOAT_NOISE)


def reloaded(script):
    torch.jit.save(script, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def exported(model, example, file):
    torch.export.save(
        torch.export.export(model, (example,), dynamic_shapes=[{0: torch.export.Dim.AUTO}]), file
    )
    return load_exported(file, torch.device("cpu"))


@pytest.mark.parametrize("form", ["eager", "traced", "scripted", "exported"])
def test_each_form_of_model_gets_the_engine_for_every_batch_size(serve, answers, form, tmp_path):
    model, example = (
        nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Flatten()),
        torch.randn(2, 1, 8, 8),
    )
    model = {
        "eager": lambda: Ordinary().eval(),
        "traced": lambda: reloaded(torch.jit.trace(model.eval(), example)),
        "scripted": lambda: reloaded(torch.jit.script(model.eval())),
        "exported": lambda: exported(model.eval(), example, tmp_path / "model.pt2"),
    }[form]()
    fast, optimizer = serve(model, batches(2, 1, 1, 8, 8))
    for rows in 1, 2, 7:
        assert_exact(fast, model, torch.randn(rows, 1, 8, 8))
    assert report(optimizer) == {
        "level": "exact",
        "inUse": [OPENVINO],
        "notInUse": {},
        "gains": {OPENVINO: 2},
    }
    assert len(answers) == 3


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (
            lambda: Around(
                lambda layer, x: layer(x).mean((2, 3)), nn.Sequential(nn.Conv2d(3, 4, 3), nn.MaxPool2d(2))
            ),
            (3, 8, 8),
        ),
        (lambda: nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), (5, 16)),
    ],
)
def test_a_lone_first_request_gives_an_engine_for_batches_too(converter, with_engines, answers, make, shape):
    twin = copy.deepcopy(model := make().eval())
    fast = FastModel(with_engines(), model)  # It stores a convolution's weights channels-last.
    for rows in 1, 1, 1, 2, 5:
        assert_exact(fast, twin, torch.randn(rows, *shape))
    assert len(answers) == 3


@pytest.mark.parametrize(
    "function",
    [
        lambda layer, x: layer(x) * (2 if x.shape[0] == 1 else 1),
        lambda layer, x: layer(x) * (2 if x.shape[0] > 4 else 1),
        lambda layer, x: layer(x) * (2 if x.shape[0] % 3 == 0 else 1),
        lambda layer, x: layer(x) / len(x),
        lambda layer, x: layer(x)[:3],
        lambda layer, x: torch.stack([layer(row) for row in x]).cumsum(0),
        lambda layer, x: (y := layer(x).squeeze(0)) * y.dim(),
    ],
)
@pytest.mark.parametrize("first", [1, 2])
def test_a_branch_on_a_shape_is_followed_for_every_shape(serve, function, first):
    fast, _ = serve(model := Around(function), batches(QUIET_CALLS, first, 128))
    for rows in range(1, 8):
        assert_exact(fast, model, torch.randn(rows, 128))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda layer, x: -x if x.max() > 50 else layer(x), "reads the values in a tensor"),
        (lambda layer, x: layer(x)[x[:, 0] > -50], "reads the values in a tensor"),
        (lambda layer, x: layer(x) * (time.time() > 0), "uses time"),
        (lambda layer, x: layer(x) + 1e-9 * torch.randn_like(x), "random numbers"),
        (lambda layer, x: layer(x).double().exp(), "torch.float64"),
        (lambda layer, x: layer(x) + (x.long() * 2**20) % 7, "multiplies whole numbers"),
        (lambda layer, x: layer(x).scatter(1, x[:, :1].abs().long(), 0.0), "bad index"),
        (lambda layer, x: (layer(x), x.shape[0]), "values other than tensors"),
    ],
)
def test_a_model_that_an_engine_could_not_follow_gets_none(serve, answers, function, reason):
    _, optimizer = serve(Around(function), batches(4))
    assert not answers and reason in report(optimizer)["notInUse"][OPENVINO]


@pytest.mark.parametrize(
    "function",
    [
        lambda table, ids: table(ids),
        lambda table, ids: table(ids - 1 + torch.ones_like(ids)),
        lambda table, ids: table.weight[ids],
        lambda table, ids: table.weight.index_select(0, ids[0]),
    ],
)
def test_an_index_out_of_range_is_the_models_own_error(serve, answers, function):
    fast, optimizer = serve(
        model := Around(function, nn.Embedding(10, 8)), [torch.tensor([[1, 9]])] * QUIET_CALLS
    )
    for bad in 10, -11, 2**32 + 1:
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            fast(torch.tensor([[1, bad]]))
    answers.clear()
    assert_exact(fast, model, torch.tensor([[0, 9]]))
    assert answers and report(optimizer)["inUse"] == [OPENVINO]


def test_odd_inputs_get_the_models_own_answer(serve):
    def function(layer, x, scale=1):
        return {"y": layer(x.float()).relu() * scale, "nothing": None}

    fast, optimizer = serve(model := Around(function), batches(QUIET_CALLS))
    x = torch.randn(2, 128)
    for odd in x * math.nan, x * math.inf, x * 1e38, x[:0], x[0], x.double(), torch.randn(128, 2).T, x:
        assert_exact(fast, model, odd)
    assert_exact(fast, model, x, scale=3)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fast(torch.randn(2, 5))
    assert report(optimizer)["inUse"] == [OPENVINO]


@pytest.mark.parametrize("how", ["inputs", "weights", "autocast", "autocast later"])
def test_a_call_in_bfloat16_is_left_to_the_model(serve, how):
    model = Around(lambda layer, x: layer(x.to(layer.weight.dtype)))
    model.to(torch.bfloat16 if how == "weights" else torch.float32)
    fast, _ = serve(model, batches(QUIET_CALLS * (how == "autocast later")), "fast")
    with torch.autocast("cpu", enabled="autocast" in how), torch.inference_mode():
        for x in batches(5):
            x = x.bfloat16() if how == "inputs" else x
            assert torch.equal(fast(x), model(x))


def test_an_answer_is_not_overwritten_by_the_next(serve):
    fast, _ = serve(model := nn.Linear(128, 128), batches(QUIET_CALLS))
    first = fast(x := torch.randn(2, 128))
    fast(torch.randn(2, 128))
    assert_exact(lambda _: first, model, x)


def test_an_engine_that_turns_out_wrong_is_dropped_and_the_model_answers(serve, monkeypatch):
    fast, optimizer = serve(model := nn.Linear(128, 128), batches(3))
    monkeypatch.setattr(runtime.Engine, "__call__", lambda _, arrays: [arrays[0] + 1])
    for x in batches(2):
        assert_exact(fast, model, x)
    assert "off by" in report(optimizer)["notInUse"][OPENVINO] and optimizer.engine_bytes == 0


def test_a_second_worker_takes_the_engine_or_the_refusal_from_the_cache(serve, converter):
    for model in nn.Linear(128, 128), Around(lambda layer, x: layer(x).double()):
        first, second = (report(serve(copy.deepcopy(model), batches(2))[1]) for _ in range(2))
        assert first == second
    assert converter.conversions == 2


@pytest.mark.parametrize(
    ("limit", "value", "reason"), [("MIN_SPEED_UP", 3, "2.00 times"), ("MAX_GROWTH", 0, "MB")]
)
def test_an_engine_that_is_no_quicker_or_too_large_is_not_used(
    serve, answers, monkeypatch, limit, value, reason
):
    monkeypatch.setattr(compiled, limit, value)
    _, optimizer = serve(nn.Linear(128, 128), batches(4))
    assert not answers and reason in report(optimizer)["notInUse"][OPENVINO]


@pytest.mark.parametrize(
    ("gains", "exact_rows"), [((2.1, 2.1), [1, 64]), ((2.3, 2.3), []), ((2.9, 1.2), [1])], ids=str
)
def test_a_lower_precision_answers_only_where_it_is_clearly_quicker_than_the_engine(
    serve, monkeypatch, gains, exact_rows
):
    half = precision.Precision("float16", 0.02, torch.float16, partial(precision._converted, torch.float16))
    monkeypatch.setattr(precision, "candidates", lambda *_, **__: [half])
    timings = iter(gains)  # On a batch, and on one row. The engine gains 2 on both.
    monkeypatch.setattr("ts._optimize.model.speed_up", lambda *_: next(timings))
    fast, _ = serve(model := nn.Linear(128, 128), batches(QUIET_CALLS), "fast", batched=True, vectors=True)
    errors = {rows: error(fast, model, torch.randn(rows, 128) * 10) for rows in (1, 64)}
    assert [rows for rows, each in errors.items() if each < FLOAT_NOISE] == exact_rows


def test_an_object_that_prints_as_the_samples_constant_goes_to_the_model(converter, with_engines, answers):
    class Three:
        def __repr__(self):
            return "2.0"

        def __float__(self):
            return 3.0

    fast = FastModel(with_engines("exact"), model := Around(scaled), channels_last=False)
    for x in batches(3):
        assert_exact(fast, model, x, 2.0)
    answered = len(answers)
    assert_exact(fast, model, x, Three())
    assert len(answers) == answered > 0


def scaled(layer, x, factor):
    return layer(x) * float(factor)


def test_the_engine_follows_the_workers_share_of_the_cores(serve, answers, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    fast, _ = serve(nn.Linear(128, 128), batches(3))

    def threads():
        fast(torch.randn(2, 128))
        return answers[-1].compiled.get_property("INFERENCE_NUM_THREADS")

    for share in 1, min(2, host.cpu_quota()), 1:
        torch.set_num_threads(share)
        wait_for(lambda share=share: threads() == share)


def test_our_own_models_weights_move_to_a_file_and_still_answer(with_engines, converter, answers):
    twin = copy.deepcopy(model := nn.Linear(2048, 2100))
    optimizer = with_engines()
    optimizer.mapped_files, optimizer.release_memory = host.mapped_files, host.release_memory
    fast = FastModel(optimizer, model, private=True, channels_last=False)
    for x in batches(6, 2, 2048):
        assert_exact(fast, twin, x)
    assert len(answers) == 4 and converter.conversions == 1
    assert not model.weight.untyped_storage().resizable() and torch.equal(model.weight, twin.weight)
    model(torch.ones(1, 2048, requires_grad=True)).sum().backward()  # As an explanation does.


def test_several_workers_keep_sharing_large_weights_under_exact(with_engines, monkeypatch):
    monkeypatch.setattr(compiled, "MAX_COPIED_BYTES", 1000)
    (optimizer := with_engines()).has_siblings = True
    FastModel(optimizer, nn.Linear(128, 128))(torch.ones(1, 128))
    assert "its own copy" in report(optimizer)["notInUse"][OPENVINO]


def test_without_the_library_the_model_runs_as_it_is(with_engines, monkeypatch):
    monkeypatch.setattr(optimizer_module, "find_spec", lambda _: None)
    fast = FastModel(optimizer := with_engines(), model := nn.Linear(128, 128))
    assert all(torch.equal(fast(x), model(x)) for x in batches(3))
    assert report(optimizer)["notInUse"] == {OPENVINO: "openvino is not installed"}


@pytest.mark.parametrize("prepare", [lambda model: model, lambda model: reloaded(torch.jit.script(model))])
def test_a_handlers_own_model_gets_the_engine_under_fast(converter, with_engines, answers, prepare):
    twin = copy.deepcopy(model := nn.Sequential(nn.Linear(128, 128), nn.Tanh()).eval())
    speed_up_own_model(with_engines("fast"), SimpleNamespace(model=(model := prepare(model))))
    for x in batches(5):
        assert_exact(model, twin, x)
    assert len(answers) == 3
    assert all(
        each.untyped_storage().resizable() for each in model.parameters()
    )  # Writes are cheap to notice.


# int8.


def until_int8(fast, optimizer, make=lambda: torch.randn(16, 128)):
    for _ in range(2 * QUIET_CALLS):
        fast(make())
    assert INT8 in report(optimizer)["inUse"], report(optimizer)


def error(fast, model, x):
    with torch.inference_mode():
        return Judge().distance(fast(x), model(x))


def test_int8_answers_only_after_it_was_right_for_inputs_that_it_was_not_calibrated_on(serve, converter):
    fast, optimizer = serve(model := nn.Linear(128, 128), [], "fast", vectors=True)
    on_trial = 0
    while INT8 not in report(optimizer)["inUse"]:
        last = error(fast, model, torch.rand(4, 128))
        on_trial += 4 * (report(optimizer)["notInUse"].get(INT8) == ON_TRIAL)
        assert last < FLOAT_NOISE or on_trial >= int8.TRIAL_ROWS
    assert FLOAT_NOISE < last < 0.2 and report(optimizer)["gains"][INT8] == 4
    # The next worker neither calibrates nor tries it again.
    _, second = serve(copy.deepcopy(model), [torch.rand(4, 128) for _ in range(6)], "fast", vectors=True)
    assert INT8 in report(second)["inUse"] and converter.conversions == 2


def test_inputs_unlike_the_calibration_get_float32(serve):
    fast, optimizer = serve(model := nn.Linear(128, 128, bias=False), [], "fast", vectors=True)
    until_int8(fast, optimizer, lambda: torch.rand(16, 128))
    x = torch.rand(4, 128)
    assert error(fast, model, x) > FLOAT_NOISE
    for odd in x * 10, -x, x / 100, torch.cat([x, x / 100]):
        assert error(fast, model, odd) < FLOAT_NOISE


def test_the_layer_that_rounding_would_spoil_stays_in_float32(serve):
    layers = [nn.Linear(128, 128, bias=False) for _ in range(4)]
    for layer in layers:
        nn.init.normal_(layer.weight, std=0.05)
    with torch.no_grad():  # Two huge weights that cancel leave the rest of each row no levels.
        layers[0].weight[1] = layers[0].weight[0]
        layers[1].weight[:, :2] = torch.tensor([20.0, -20.0])
    model = nn.Sequential(*(each for layer in layers for each in (layer, nn.Tanh())))
    fast, optimizer = serve(model, [], "fast", vectors=True)
    until_int8(fast, optimizer)
    assert FLOAT_NOISE < error(fast, model, torch.randn(16, 128).clamp(-3, 3)) < 0.2


def test_int8_that_fails_its_trial_never_answers(serve):
    nn.init.constant_((model := nn.Linear(128, 128, bias=False)).weight, 1)
    fast, optimizer = serve(model, [torch.rand(16, 128) - 0.1 for _ in range(5)], "fast", vectors=True)
    assert report(optimizer)["notInUse"][INT8] == ON_TRIAL
    for _ in range(10):  # These are within the range, but their sums are tiny beside it.
        assert error(fast, model, torch.tensor([[0.5, *[-0.0035] * 127]]) + torch.rand(16, 128) / 1e5) < 1e-3
    assert "off by" in report(optimizer)["notInUse"][INT8] and report(optimizer)["inUse"] == [OPENVINO]


@pytest.mark.parametrize("splits", [True, False])
def test_a_classifier_keeps_its_top_class_for_98_in_100(serve, splits):
    fast, optimizer = serve(model := nn.Linear(128, 50, bias=False), [], "fast", splits=splits)
    until_int8(fast, optimizer, lambda: torch.rand(4, 128) - 0.5)
    inputs = [torch.rand(4, 128) - 0.5 for _ in range(500)]
    same = torch.cat([fast(x).argmax(1) == model(x).argmax(1) for x in inputs])
    assert same.float().mean() >= 0.98 and max(error(fast, model, x) for x in inputs[:20]) > FLOAT_NOISE


def test_int8_is_dropped_once_most_inputs_are_near_ties_that_run_twice(serve):
    fast, optimizer = serve(model := nn.Linear(128, 50, bias=False), [], "fast", splits=True)
    until_int8(fast, optimizer, lambda: torch.rand(4, 128) - 0.5)
    fast._compiled._quantized._loaded.trial.near_tie = 0.02  # Whatever its trial happened to meet.
    inputs = torch.rand(5000, 128) - 0.5
    for x in inputs[int8.leads(model(inputs).detach().numpy()) < 0.005][: int8.TRIAL_ROWS].split(4):
        assert error(fast, model, x) < FLOAT_NOISE
    assert "in doubt" in report(optimizer)["notInUse"][INT8] and report(optimizer)["inUse"] == [OPENVINO]


def test_a_second_worker_with_the_same_one_input_is_not_calibrated_again(serve, converter):
    model, x = nn.Linear(128, 128), torch.rand(1, 128)
    for _ in range(2):
        until_int8(*serve(copy.deepcopy(model), [], "fast", vectors=True), x.clone)
    assert converter.conversions == 2


def test_int8_that_has_seen_one_input_answers_no_other_until_it_has_been_calibrated_again(serve, converter):
    fast, optimizer = serve(model := nn.Linear(128, 128), [], "fast", vectors=True)
    until_int8(fast, optimizer, torch.rand(1, 128).clone)
    assert max(error(fast, model, torch.rand(1, 128)) for _ in range(int8.TRIAL_ROWS)) < FLOAT_NOISE
    assert max(error(fast, model, torch.rand(16, 128)) for _ in range(20)) > FLOAT_NOISE
    assert converter.conversions == 3


def test_very_short_texts_get_float32_in_any_company(with_engines, converter):
    model = Around(
        lambda layers, x: layers(x["input_ids"]).sum(1),
        nn.Sequential(nn.Embedding(50, 128, 0), nn.Linear(128, 128, bias=False)),
    )
    fast = FastModel(optimizer := with_engines("fast"), model, batched=True, private=True, vectors=True)
    texts = TextModel(optimizer, fast, {"input_ids": 0}, 64, left=False)

    def of_lengths(*lengths):
        return [{"input_ids": torch.randint(1, 50, (each,)).tolist()} for each in lengths]

    until_int8(texts, optimizer, lambda: of_lengths(*[9] * 16))
    short, usual = some = of_lengths(3, 9)
    errors = [
        Judge().distance(row[None], fast.plainly({"input_ids": torch.tensor([text["input_ids"]])}))
        for row, text in zip(texts(some), (short, usual), strict=True)
    ]
    assert errors[0] < FLOAT_NOISE < errors[1]


# The converter's own process.


@pytest.mark.parametrize(
    ("convert", "reason"),
    [
        (lambda _: signal.pause(), "took more than 8 s"),
        (lambda _: os.kill(os.getpid(), signal.SIGKILL), "ended with SIGKILL"),
        (lambda _: bytearray(2**60), "MemoryError"),
    ],
)
def test_a_conversion_that_hangs_or_dies_says_so_and_leaves_nothing(
    with_engines, monkeypatch, convert, reason
):
    monkeypatch.setattr(converter_module, "TIMEOUT_S", 8 if "8 s" in reason else 600)
    optimizer = with_engines()
    conversion = Conversion(optimizer, "path", "subject", libraries=[], convert=convert, load=repr)
    assert conversion.take() is None and reason in report(optimizer)["notInUse"]["path"]
    assert [each.name for each in optimizer.engine_cache.folder.iterdir()] == [".lock"]


def test_no_conversion_starts_without_the_memory_for_it(with_engines):
    (optimizer := with_engines()).available_memory = lambda: 10**8
    fast = FastModel(optimizer, model := nn.Linear(128, 128))
    assert all(torch.equal(fast(x), model(x)) for x in batches(3))
    assert "0.1 is free" in report(optimizer)["notInUse"][OPENVINO]


def test_the_engines_libraries_report_no_usage():
    code = "import sys, ts, nncf, openvino; print([m for m in sys.modules if 'openvino_telemetry.' in m])"
    assert find_spec("openvino_telemetry") is None and version("openvino-telemetry")  # Installed, and barred.
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
