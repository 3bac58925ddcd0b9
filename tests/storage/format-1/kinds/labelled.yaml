source: labels.csv
steps: {load: {size: 4}}
