"""Micro-batching and leftover threads, on a real server in a thread and in a child."""

import io
import json
from concurrent.futures import ThreadPoolExecutor

from PIL import ExifTags, Image

from tests.support.server import wait_for

MICRO = """
    import os, time
    from ts.handler_utils.micro_batching import MicroBatching
    from ts.handler_utils.utils import send_intermediate_predict_response

    class Handler:
        def initialize(self, context):
            steps = {"preprocess": 2, "inference": 2, "postprocess": 2}
            self.handle = MicroBatching(self, parallelism=steps)

        def step(self, name, jobs):
            (job,) = jobs
            if job.get("step") == name:
                if "touch" in job:
                    open(job["touch"], "w").close()
                while "gate" in job and not os.path.exists(job["gate"]):
                    time.sleep(0.01)
                ids = {0: self.context.request_ids[self.handle.get_micro_batch_idx()]}
                for _ in range(job.get("pieces", 0)):
                    send_intermediate_predict_response([job["text"] * 5000], ids, "", 200, self.context)
                if job.get("fail"):
                    raise KeyError(name)
            return jobs

        def preprocess(self, rows):
            return self.step("preprocess", [row["body"] for row in rows])

        def inference(self, jobs):
            return self.step("inference", jobs)

        def postprocess(self, jobs):
            return [job.get("text", "") for job in self.step("postprocess", jobs)]
"""

LEFTOVER = """
    from ts.handler_utils.utils import send_intermediate_predict_response
    from threading import Thread

    earlier = []

    def handle(data, context):
        if data is None:
            return None
        for ids in earlier:
            late = Thread(target=send_intermediate_predict_response, args=(["secret"], ids, "", 200, context))
            late.start()
            late.join()
        earlier.append(context.request_ids)
        return [f"answer {len(earlier)}"]
"""

PAIRS = {"batchSize": 2, "maxBatchDelay": 100_000, "strictBatchDelay": True, "responseTimeout": 1000}


def together(server, model, *jobs):
    with ThreadPoolExecutor() as pool:
        return list(
            pool.map(lambda job: server.predict(model, json=json.loads(json.dumps(job, default=str))), jobs)
        )


def test_an_exception_in_a_step_does_not_wait_for_the_other_slices(server, isolation, gate, tmp_path):
    name, started = f"whole-{isolation}", tmp_path / "started"
    server.deploy(name, MICRO, config={**PAIRS, "isolation": isolation, "splitFailedBatches": False})
    stuck = {"step": "preprocess", "touch": started, "gate": gate, "pieces": 1, "text": "late"}
    for response in together(server, name, stuck, {"step": "inference", "gate": started, "fail": True}):
        assert response.status_code == 503
        assert "KeyError" in response.json()["message"]
    gate.touch()
    assert [each.text for each in together(server, name, {"text": "a"}, {"text": "b"})] == ["a", "b"]
    assert server.describe(name)["restarts"] == 0


def test_only_the_request_at_fault_fails_and_parallel_streams_stay_apart(server, isolation):
    name = f"split-{isolation}"
    server.deploy(name, MICRO, config={**PAIRS, "isolation": isolation, "splitFailedBatches": True})
    for step in "preprocess", "inference", "postprocess":
        good, bad = together(server, name, {"text": "fine"}, {"step": step, "fail": True})
        assert (good.text, bad.status_code) == ("fine", 503)
        wait_for(
            lambda step=step: server.describe(name)["failures"][-1]["message"] == repr(step), "the cause"
        )

    streams = together(server, name, *({"step": "inference", "pieces": 100, "text": text} for text in "xy"))
    assert [(set(each.text), len(each.text)) for each in streams] == [({"x"}, 500_001), ({"y"}, 500_001)]


def test_a_piece_for_a_request_that_is_over_reaches_no_other_client(server, isolation):
    name = f"leftover-{isolation}"
    server.deploy(name, LEFTOVER, config={"isolation": isolation})
    assert [server.predict(name).text for _ in range(2)] == ["answer 1", "answer 2"]


def test_a_built_in_handler_turns_a_photo_upright_unless_the_model_says_not_to(server):
    source = """
        import torch
        from ts.torch_handler.image_classifier import ImageClassifier

        class Handler(ImageClassifier):
            def initialize(self, context):
                pass

            def handle(self, data, context):
                self.context = context
                self.image_processing = lambda image: torch.tensor(image.size)
                return self.preprocess(data).tolist()
    """
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (40, 20)).save(photo := io.BytesIO(), "JPEG", exif=exif)
    for name, upright, size in ("upright", True, [20, 40]), ("as_stored", False, [40, 20]):
        server.deploy(name, source, config={"exifOrientation": upright})
        assert server.predict(name, content=photo.getvalue()).json() == size
