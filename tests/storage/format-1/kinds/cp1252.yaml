source: cp1252.csv
