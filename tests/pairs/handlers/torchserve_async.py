import work


class Handler:
    def initialize(self, context):
        pass

    async def handle(self, data, context):
        body = work.body_of(data[0])
        return [work.run_body(body, await work.prepare_async(work.read(body)[0]))]
