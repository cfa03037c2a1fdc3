"""The echo or the MLP, as a user of mosec would write it."""

import os

import mosec


class Echo(mosec.Worker):
    def forward(self, data):
        return data


class Mlp(mosec.Worker):
    def __init__(self):
        import networks

        super().__init__()
        self.predict, self.model = networks.predict, networks.mlp()

    def forward(self, data):
        return self.predict(self.model, data)


if __name__ == "__main__":
    server, workers = mosec.Server(), int(os.environ["WORKERS"])
    if os.environ["MODEL"] == "echo":
        server.append_worker(Echo, num=workers)
    else:
        server.append_worker(Mlp, num=workers, max_batch_size=32, max_wait_time=5)
    server.run()
