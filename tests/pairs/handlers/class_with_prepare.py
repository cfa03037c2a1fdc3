import work


class Handler:
    def load(self):
        self.run = work.run

    def prepare(self, query: str, documents: list[str] | None = None, task: str = ""):
        return work.prepare(query)

    def predict(self, batch):
        return [self.run(prepared) for prepared in batch]
