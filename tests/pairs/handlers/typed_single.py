import work


def predict(query: str, documents: list[str] | None = None):
    return work.run(work.prepare(query))
