source: photos
split: {train: 0.4, val: 0.3, test: 0.3}
steps:
  load: {size: 4}
  drawn: {use: "seed_steps:drawn"}
