source: {path: growing.csv, label: y}
steps: {load: {}, normalise: {freeze: true}}
