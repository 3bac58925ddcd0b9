def named(batch, labels):
    return [f"é{int(row.sum())}" for row in batch], labels + 10
