source: photos
steps:
  load: {}
  normalise: {}
  embed: {model: ./model}
  int8: {use: embed, input: normalise, model: ./model, precision: int8}
