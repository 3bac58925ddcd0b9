source: wrapped
steps:
  load: {size: 4}
