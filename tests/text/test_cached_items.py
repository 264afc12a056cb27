import pytest

from swath.v1.text_pb2 import ChoicesInput, TextInput
from swath_preprocess.text import images
from swath_preprocess.text.tokenizer import Tokenizer
from tests.text.tiny_models import picture


@pytest.fixture
def spy(pipeline, monkeypatch):
    """Empties the cache, and records a function's arguments from then on."""

    def watch(owner, name):
        calls, real = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or real(*given))
        return calls

    pipeline.cache(reset=True)
    return watch


def test_only_new_texts_are_tokenized(pipeline, spy):
    calls = spy(Tokenizer, "encode_all")
    first = pipeline.run(TextInput(texts=["river", "fire", "river"]), model="bert").text
    second = pipeline.run(TextInput(texts=["town", "fire"]), model="bert").text
    assert [texts for _, texts in calls] == [["river", "fire"], ["town"]]
    assert second.embeddings[1].dense == pytest.approx(first.embeddings[1].dense, abs=1e-6)
    assert pipeline.cache().hit_ratio == 0.25


def test_an_image_is_decoded_again_only_if_something_about_it_changed(pipeline, spy, tmp_path):
    calls, path = spy(images, "_decoded"), tmp_path / "image.bmp"

    def decodes(model="vlm", cache_salt=None, **fields):
        fields = {"images": [{"raw": {"path": str(path)}}]} | fields
        calls.clear()
        request = ChoicesInput(text="water?", choices=["yes"], **fields)
        pipeline.run(request, model=model, cache_salt=cache_salt)
        return len(calls)

    path.write_bytes(picture(0, 40, 40, "BMP"))
    assert [decodes(), decodes()] == [1, 0]
    assert (
        decodes(images=[{"raw": {"content": c}} for c in (path.read_bytes(), picture(1, 9, 9))])
        == 1
    )
    assert decodes(image_size_px=64) == 1
    assert decodes(model="other-vlm") == 1
    assert decodes(cache_salt="mine") == 1
    path.write_bytes(picture(1, 40, 40, "BMP"))
    assert decodes() == 1
