import work


def predict(batch):
    return [work.run_body(*work.prepare_body(body)) for body in batch]
