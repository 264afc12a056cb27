import pytest

import swath
from swath.config import Config
from tests.text import tiny_models

MAKERS = {
    "bert": tiny_models.sentence_encoder,
    "cls": lambda folder: tiny_models.sentence_encoder(folder, "Roberta", "cls_token"),
    "mpnet": lambda folder: tiny_models.sentence_encoder(folder, "MPNet", "max_tokens"),
    "sparse": tiny_models.sparse_encoder,
    "llama": tiny_models.language_model,
    "gpt2": tiny_models.gpt2,
    "bart": tiny_models.bart,
    "t5": tiny_models.encoder_decoder,
    "vlm": tiny_models.vision_language_model,
    "other-vlm": lambda folder: tiny_models.vision_language_model(folder, seed=1),
}


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return {name: make(tmp_path_factory.mktemp(name)) for name, make in MAKERS.items()}


@pytest.fixture(scope="session")
def model_settings(folders):
    # Threads that spin for each other cost far more than models this small do.
    models = {n: {"source": str(f), "options": {"threads": 1}} for n, f in folders.items()}
    return models | {"one-image": models["vlm"] | {"max_items": {"image": 1}}}


@pytest.fixture(scope="package")
def pipeline(model_settings):
    with swath.Pipeline(Config(models=model_settings)) as pipeline:
        yield pipeline
