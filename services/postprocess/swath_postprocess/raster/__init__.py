"""The parts that turn tiles into maps, polygons and pictures."""
