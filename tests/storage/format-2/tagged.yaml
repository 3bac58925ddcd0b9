source: {path: tagged.csv, label_separator: "|"}
