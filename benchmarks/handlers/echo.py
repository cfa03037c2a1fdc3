def handle(data, context):
    return data and [row["body"] for row in data]
