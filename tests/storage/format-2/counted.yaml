source: counted.npz
exclude: ["train:3"]
steps:
  load: {}
  first: {use: "second_steps:first"}
  filter: {min: 0.2}
loaders: {column: load}
