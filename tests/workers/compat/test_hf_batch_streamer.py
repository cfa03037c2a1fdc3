import threading

import pytest

from ts.handler_utils.hf_batch_streamer import TextIteratorStreamerBatch


@pytest.mark.slow
def test_each_row_streams_the_text_that_generate_returns():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    inputs = tokenizer(["One, two,", "The cat sat on"], return_tensors="pt")
    options = {**inputs, "max_new_tokens": 8, "do_sample": False}
    streamer = TextIteratorStreamerBatch(tokenizer, 2, skip_prompt=True, timeout=120)
    thread = threading.Thread(target=model.generate, kwargs={**options, "streamer": streamer})
    thread.start()
    streamed = ["".join(row) for row in zip(*streamer, strict=True)]
    thread.join()
    assert streamed == tokenizer.batch_decode(model.generate(**options)[:, inputs.input_ids.shape[1] :])
