"""The same requests through the four services, and through the contract kit."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import numpy as np
import pytest

from swath.config import Config
from swath.errors import InvalidInputError, NotAllowedError
from swath.testing import check_processor
from swath.v1.text_pb2 import (
    IMAGE_FORMAT_PRECOMPUTED_EMBEDDING,
    IMAGE_FORMAT_PROCESSOR_OUTPUT,
    ChoicesInput,
    TextInput,
)
from tests.served import serve
from tests.text.tiny_models import picture, sentence

TEXTS = [TextInput(texts=[sentence(seed, 5), sentence(seed, 60)]) for seed in range(2)]
IMAGES = [{"raw": {"content": picture(seed, 50, 70)}} for seed in range(2)]


def question(**fields):
    return ChoicesInput(text="is there water?", choices=["yes", "no water"], **fields)


CASES = {
    "text-embedding": ("bert", TEXTS, [TextInput()]),
    "sparse-embedding": ("sparse", TEXTS, [TextInput(texts=["a"], dimensions=2)]),
    "choices": (
        "vlm",
        [
            question(images=IMAGES),
            question(images=IMAGES, export=IMAGE_FORMAT_PROCESSOR_OUTPUT),
            question(images=IMAGES, export=IMAGE_FORMAT_PRECOMPUTED_EMBEDDING),
        ],
        [question(images=IMAGES * 3)],
    ),
}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A folder with one image, and a loopback URL for that folder."""
    folder = tmp_path_factory.mktemp("shared")
    (folder / "image.png").write_bytes(picture(0, 50, 70))
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        yield folder, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def client(tmp_path_factory, model_settings, shared):
    config = {
        "models": {model: model_settings[model] for model, *_ in CASES.values()},
        "allow": {"paths": [str(shared[0])], "urls": [f"{shared[1]}/image.png"]},
    }
    with serve(tmp_path_factory.mktemp("served"), config=config) as service:  # noqa: SIM117
        with service.client() as client:
            yield client


@pytest.mark.parametrize("processor", CASES)
def test_it_keeps_the_contract_and_gives_the_same_result_served(client, model_settings, processor):
    model, good, bad = CASES[processor]
    config = Config(models={model: model_settings[model]})
    responses = check_processor(processor, model, good=good, bad=bad, config=config)
    for request, local in zip(good, responses, strict=True):
        served = client.run(request, model=model, processor=processor)
        kind = local.WhichOneof("result")
        assert getattr(served, kind) == getattr(local, kind)


def test_an_image_comes_by_path_or_url_within_the_allow_lists(client, shared, tmp_path):
    def ask(**source):
        return client.run(question(images=[{"raw": source}]), model="vlm").choices

    folder, url = shared
    assert ask(path=str(folder / "image.png")) == ask(**IMAGES[0]["raw"])
    assert ask(url=f"{url}/image.png") == ask(**IMAGES[0]["raw"])
    (tmp_path / "image.png").write_bytes(picture(0, 50, 70))
    for outside in ({"path": str(tmp_path / "image.png")}, {"url": f"{url}/other.png"}):
        with pytest.raises(NotAllowedError):
            ask(**outside)


def test_bad_prompts_among_concurrent_ones_fail_alone(client):
    def pool(last):
        return client.pool({"input_ids": [0, 50, last]}, task="embedding", model="bert")[
            "embedding"
        ]

    with ThreadPoolExecutor(24) as threads:
        calls = {last: threads.submit(pool, last) for last in range(300, 420, 5)}
    for last, call in calls.items():
        if last < 400:
            np.testing.assert_allclose(call.result(), pool(last), atol=1e-5)
        else:
            with pytest.raises(InvalidInputError, match=f"holds {last}"):
                call.result()
