import torch

import tensorprep as tp


@tp.step(per_row=True, version=1)
def measure(caption):
    if "curse" in caption:
        raise tp.Reject("it is a curse")
    return {"length": len(caption), "codes": torch.tensor([*caption.encode()])}


@tp.step(version=1)
def first(rows):
    return rows[:, 0]
