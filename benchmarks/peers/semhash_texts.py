"""Find near copies with semhash, and print how many texts stay.

The encoder has the sizes of its default one, but MiniLM's word vectors, which all suites download.
"""

import json
import sys

from huggingface_hub import hf_hub_download
from model2vec import StaticModel
from safetensors import safe_open
from semhash import SemHash
from tokenizers import Tokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"

with safe_open(hf_hub_download(MODEL, "model.safetensors"), "numpy") as weights:
    vectors = weights.get_tensor("embeddings.word_embeddings.weight")[:, :256]
tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
tokenizer.no_padding()
encoder = StaticModel(vectors - vectors.mean(0), tokenizer, normalize=True)
texts = []
for path in sys.argv[1:]:
    with open(path) as lines:
        texts += [json.loads(line)["text"] for line in lines]
print(len(SemHash.from_records(texts, model=encoder).self_deduplicate(threshold=0.95).selected))
