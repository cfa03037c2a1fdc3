import networks


class Handler:
    def initialize(self, context):
        self.model = networks.mlp()

    def handle(self, data, context):
        return networks.predict(self.model, [row["body"] for row in data])
