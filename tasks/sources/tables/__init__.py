"""Tables of features, of texts, or of images with their labels."""
