"""The echo or the MLP, as a user of LitServe would write it."""

import os

import litserve


class Echo(litserve.LitAPI):
    def predict(self, body):
        return body


class Mlp(litserve.LitAPI):
    def setup(self, device):
        import networks

        self.run, self.model = networks.predict, networks.mlp()

    def predict(self, bodies):
        return self.run(self.model, bodies)


if __name__ == "__main__":
    api = Echo() if os.environ["MODEL"] == "echo" else Mlp(max_batch_size=32, batch_timeout=0.005)
    litserve.LitServer(api, accelerator="cpu").run(
        host="127.0.0.1", port=int(os.environ["PORT"]), log_level="warning", generate_client_file=False
    )
