source:
  path: pairs
  fields: {image: "**/*.png", caption: "**/*.txt"}
max_rejected: 0.5
steps:
  image: {use: load, size: native}
  caption: {use: load}
  measure: {use: "second_steps:measure"}
  filter: {input: measure.length, min: 6}
  tiles: {input: image, size: 4}
  pool: {}
  normalise: {}
