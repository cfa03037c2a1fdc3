import work


def predict(query: str):
    text = work.run(work.prepare(query))
    yield from (text[:2], text[2:4], text[4:])
