import work


def predict(query: str, documents: list[str] | None = None, task: str = ""):
    return work.run(work.prepare(query))
