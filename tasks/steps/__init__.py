"""The steps. `spec` and `node` describe them without torch; the other modules compute."""
