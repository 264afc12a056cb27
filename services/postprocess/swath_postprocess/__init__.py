"""The postprocess stage: outputs in, one result out."""
