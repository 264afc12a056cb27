"""From a TerraTorch folder to a built model. These modules need the `terratorch` extra."""
