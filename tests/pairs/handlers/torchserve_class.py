import steps
import work


class Handler:
    def initialize(self, context):
        pass

    def preprocess(self, rows):
        return [row and work.prepare_body(work.body_of(row)) for row in rows]

    def handle(self, data, context):
        prepared = self.preprocess(data)
        return steps.outputs([each and work.run_body(*each) for each in prepared], context)
