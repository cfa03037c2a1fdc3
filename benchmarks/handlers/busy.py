"""Pure Python that never gives up the GIL by itself."""


def handle(data, context):
    return data and [sum(number * number for number in range(row["body"]["n"])) for row in data]
