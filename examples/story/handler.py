import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ts.handler_utils.utils import send_intermediate_predict_response
from ts.utils.util import PredictionException


class StoryHandler:
    """Takes `{"prompt": text, "max_new_tokens": n}`, and streams the likeliest continuation."""

    def initialize(self, context):
        folder = context.system_properties["model_dir"]
        self.device = context.system_properties["device"]
        self.limit = context.model_yaml_config["handler"]["max_new_tokens"]
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.model = AutoModelForCausalLM.from_pretrained(folder).to(self.device).eval()

    def handle(self, data, context):
        (row,) = data  # The batch size is 1.
        prompt, count = self.read(row.get("body"))
        context.set_response_content_type(0, "text/plain; charset=utf-8")
        tokens, unsent = 0, []
        for token in self.generate(prompt, count):
            if context.client_disconnected():
                break
            tokens += 1
            unsent.append(token)
            text = self.tokenizer.decode(unsent)
            if not text.endswith("\ufffd"):  # A token can end in the middle of a character.
                send_intermediate_predict_response([text], context.request_ids, "", 200, context)
                unsent.clear()
        context.metrics.add_counter("GeneratedTokens", tokens)
        return [self.tokenizer.decode(unsent)]

    def read(self, body):
        if not (isinstance(body, dict) and isinstance(body.get("prompt"), str) and body["prompt"]):
            raise PredictionException('Send JSON such as {"prompt": "Once upon a time"}', 400)
        count = body.get("max_new_tokens", 40)
        if not (isinstance(count, int) and 1 <= count <= self.limit):
            raise PredictionException(f"max_new_tokens must be from 1 to {self.limit}", 400)
        prompt = self.tokenizer.encode(body["prompt"])
        room = self.model.config.max_position_embeddings - count
        if len(prompt) > room:
            raise PredictionException(
                f"The prompt is {len(prompt)} tokens, and there is room for {room}", 400
            )
        return prompt, count

    @torch.inference_mode()
    def generate(self, prompt, count):
        new, cache = prompt, None
        for _ in range(count):
            # The cache goes in and out by position, since its name differs between releases of transformers.
            logits, cache = self.model(torch.tensor([new], device=self.device), cache, use_cache=True)[:2]
            token = int(logits[0, -1].argmax())
            if token == self.tokenizer.eos_token_id:
                return
            yield token
            new = [token]
