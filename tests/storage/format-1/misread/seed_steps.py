def drawn(batch, seeds):
    return seeds
