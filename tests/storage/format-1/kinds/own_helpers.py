OFFSET = 2


def shift(values):
    return values + OFFSET
