# A TerraTorch config. training/train_flood_tiny.py trains this model, and
# `swath model build models/flood-tiny` builds it.
model:
  class_path: terratorch.tasks.SemanticSegmentationTask
  init_args:
    model_factory: EncoderDecoderFactory
    model_args:
      backbone: prithvi_eo_v2_tiny_tl
      backbone_pretrained: false
      backbone_bands: [BLUE, GREEN, RED, NIR_NARROW, SWIR_1, SWIR_2]
      necks:
        - {name: SelectIndices, indices: [2, 5, 8, 11]}
        - {name: ReshapeTokensToImage}
        - {name: LearnedInterpolateToPyramidal}
      decoder: UperNetDecoder
      decoder_channels: 64
      decoder_align_corners: false
      num_classes: 2
    class_names: [dry, water]
    loss: ce
    ignore_index: -1
    tiled_inference_parameters: {h_crop: 512, w_crop: 512}
data:
  class_path: terratorch.datamodules.Sen1Floods11NonGeoDataModule
  init_args:
    data_root: sen1floods11
    bands: [BLUE, GREEN, RED, NIR_NARROW, SWIR_1, SWIR_2]
    constant_scale: 0.0001
    no_data_replace: 0
    use_metadata: false
