"""From a model's entry in the config to a running engine."""

from swath import plugins
from swath.config import Config, ModelConfig
from swath.errors import NotFoundError
from swath.plugins import Engine, RemoteEngine


def open_engine(name: str, model: ModelConfig, config: Config) -> Engine | RemoteEngine:
    """Start the engine that the config names, or else the embedded one that suits the model."""
    plugin = plugins.load(plugins.ENGINES, model.engine or _default_engine(model.source or name))
    engine: Engine | RemoteEngine = plugin(name, model, config)
    return engine


def _default_engine(source: str) -> str:
    if source == "water-index":
        return "water-index"
    raise NotFoundError(f"there is no model {source!r}; try water-index")
