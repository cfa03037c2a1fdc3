import sys
import time

import networks


class Handler:
    def initialize(self, context):
        self.model = networks.mlp()

    def handle(self, data, context):
        if "exit" in data[0]["body"]:
            sys.exit(1)
        if "hang" in data[0]["body"]:
            time.sleep(3600)
        return [{}]
