source: photos
steps:
  load: {size: 4}
  flipped: {use: augment, transforms: [RandomHorizontalFlip, RandomVerticalFlip], epochs: 2}
  darkened: {use: augment, transforms: "own_steps:darken", epochs: 2, seed: 1, keep: false}
  scaled: {use: "own_steps:scaled", amount: 0.5}
  drawn: {use: "own_steps:drawn"}
