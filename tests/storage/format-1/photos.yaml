source: photos
store: store
split: {train: 0.8, val: 0.2}
steps:
  load: {size: 4}
  augment: {transforms: RandomInvert, epochs: 2}
  normalise: {}
  named: {use: "format_steps:named", input: load}
loaders: {column: normalise}
