source: utf8.csv
