source: counted.csv
steps:
  load: {}
