import steps
import work


def handle(data, context):
    if data is None:
        return None
    return steps.outputs(
        [row and work.run_body(*work.prepare_body(work.body_of(row))) for row in data], context
    )
