import json


def report(data, context):
    """A node with several parents gets each one's output, as bytes, under that parent's name."""
    if data is None:  # The one call at load.
        return None
    return [{"text": row["story"].decode(), "mood": json.loads(row["sentiment"])} for row in data]
