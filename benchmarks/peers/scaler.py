"""The usual script for a table: pandas, StandardScaler, one-hot categories and torch.save."""

import sys

import numpy as np
import pandas as pd
import torch
from sklearn.preprocessing import StandardScaler

if __name__ == "__main__":
    table = pd.read_csv(sys.argv[1])
    targets = torch.tensor(table.pop("label").factorize(sort=True)[0])
    numbers = StandardScaler().fit_transform(table.select_dtypes("number"))
    inputs = np.hstack([numbers, pd.get_dummies(table.select_dtypes(exclude="number"))])
    torch.save({"inputs": torch.from_numpy(inputs).float(), "targets": targets}, "table.pt")
