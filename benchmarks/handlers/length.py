def handle(data, context):
    return data and [len(row["body"]) for row in data]
