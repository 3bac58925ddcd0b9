source: {path: few.csv, fields: {note: {as: text}, numbers: {as: features}}}
steps: {note: {use: load}, numbers: {use: load}}
