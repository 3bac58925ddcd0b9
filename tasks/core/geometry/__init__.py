"""Where the pixels of a picture go when it is turned, resized and cropped."""
