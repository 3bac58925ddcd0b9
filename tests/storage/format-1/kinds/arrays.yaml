source: arrays.npz
