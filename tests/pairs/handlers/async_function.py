import work


async def predict(query: str, documents: list[str] | None = None, task: str = ""):
    return work.run(await work.prepare_async(query))
