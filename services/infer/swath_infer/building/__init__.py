"""From a TerraTorch folder to a built model. Building needs the `terratorch` extra."""
