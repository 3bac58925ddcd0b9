source: table.csv
store: store
