"""The engines that run raster models in this process."""
