import work

import relight


@relight.task(work.TASK)
def predict(query: str, documents: list[str] | None = None, task: str = ""):
    return work.run(work.prepare(query))
