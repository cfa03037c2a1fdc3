import networks
import torch


class Handler:
    """`rows` copies of the input set how much arithmetic one request is."""

    def initialize(self, context):
        self.model = networks.deep(256)

    def handle(self, data, context):
        body = data[0]["body"]
        with torch.inference_mode():
            return [{"y": self.model(torch.tensor(body["x"]).repeat(body["rows"], 1))[0].tolist()}]
