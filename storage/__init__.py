"""Keys, the artifact format and the store. Only `writer` and `reader` import torch."""
