source: tensors.pt
steps: {load: {}, normalise: {save_as: float16}}
