"""`swath model`: build a model, and look at one."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

if TYPE_CHECKING:
    from swath.v1.model_pb2 import ModelInfo
    from swath_infer.manifest import Manifest

app = typer.Typer(help="Build models, and look at them.", no_args_is_help=True)

ConfigOption = Annotated[Path | None, typer.Option("--config", help="A YAML config file.")]
Rows = list[tuple[str, str]]


@app.command()
def build(
    source: Annotated[
        str, typer.Argument(help="A TerraTorch folder or config, a Hugging Face id, or its name.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")],
    samples: Annotated[
        Path | None,
        typer.Option(help="Real scenes for the accuracy gate; by default, the model's examples."),
    ] = None,
    precision: Annotated[
        str,
        typer.Option(
            help="auto (the fastest that passes the gate), float32, int8, int8-per-token, ..."
        ),
    ] = "auto",
    bands: Annotated[str, typer.Option(help="The model's bands in order: BLUE,GREEN,...")] = "",
    tile_size: Annotated[int | None, typer.Option(help="The side of a tile, in pixels.")] = None,
    units: Annotated[
        Literal["reflectance", "reflectance-x10000"] | None,
        typer.Option(help="The units of the config's means and stds."),
    ] = None,
    classes: Annotated[str, typer.Option(help="Names for the outputs: dry,water")] = "",
    checkpoint: Annotated[str, typer.Option(help="Which checkpoint, if there are several.")] = "",
    config: ConfigOption = None,
) -> None:
    """Turn a TerraTorch model into a folder that is served without torch."""
    from swath.config import load_config
    from swath_infer.building import builder
    from swath_infer.building.blueprint import Choices

    manifest = builder.build(
        source,
        output,
        load_config(config),
        precision=precision,
        samples=samples,
        choices=Choices(_items(bands), tile_size, units, _items(classes), checkpoint),
    )
    info = manifest.describe(str(output), "openvino", manifest.variant.precision, 1)
    _print(_model_rows(info) + _build_rows(manifest))


@app.command()
def show(
    model: Annotated[str, typer.Argument(help="Whatever --model takes.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
    config: ConfigOption = None,
) -> None:
    """Say what a model takes and gives, and how its accuracy check went."""
    from google.protobuf.json_format import MessageToDict

    from swath.config import load_config
    from swath_infer.catalog import describe

    info, manifest = describe(model, load_config(config))
    if as_json:
        described = MessageToDict(info, preserving_proto_field_name=True)
        described["manifest"] = manifest and manifest.model_dump(mode="json")
        typer.echo(json.dumps(described, indent=2))
    else:
        _print(_model_rows(info) + (_build_rows(manifest) if manifest else []))


def _items(text: str) -> tuple[str, ...]:
    return tuple(item.strip() for item in text.split(",") if item.strip())


def _model_rows(info: "ModelInfo") -> Rows:
    raster = info.raster
    needs = {"location": raster.needs_location, "date": raster.needs_date}
    trained_on = [f"{raster.pixel_size_m:g} m" if raster.pixel_size_m else "", raster.product_level]
    return [
        ("model", info.name),
        ("notice", info.notice),
        ("processor", info.default_processor),
        ("tasks", ", ".join(info.tasks)),
        ("bands", ", ".join(raster.bands)),
        ("units", raster.units),
        ("tile", f"{raster.tile_size_px} px" if raster.tile_size_px else ""),
        ("dates", str(raster.date_count) if raster.date_count > 1 else ""),
        ("also needs", ", ".join(name for name, needed in needs.items() if needed)),
        ("trained on", ", ".join(filter(None, trained_on))),
        ("classes", ", ".join(f"{n} {name}" for n, name in enumerate(raster.classes))),
        ("variables", ", ".join(raster.variables)),
        ("precision", info.precision),
        ("fingerprint", info.fingerprint),
        ("encoder", info.encoder_fingerprint),
    ]


def _build_rows(manifest: "Manifest") -> Rows:
    accuracy = manifest.accuracy
    rows = [
        ("built from", manifest.source),
        ("float32", f"scores within {accuracy.float32_error:.1e} of TerraTorch's"),
    ]
    for trial in accuracy.trials:
        figures = [f"gate {trial.verdict}"]
        if trial.agreement is not None:
            figures.append(f"{trial.agreement:.3%} of pixels agree in {trial.gate_tiles} tiles")
        figures += [f"{name} IoU {iou:.4f}" for name, iou in trial.class_iou.items()]
        if trial.score_error is not None:
            figures.append(f"score error {trial.score_error:.2%}")
        rows.append(
            (trial.precision, ", ".join([*figures, f"{trial.seconds_per_tile:.2f} s a tile"]))
        )
    return [*rows, ("decision", accuracy.decision)]


def _print(rows: Rows) -> None:
    width = max(len(label) for label, value in rows if value)
    for label, value in rows:
        if value:
            # Names come from a downloaded config, and must not steer the terminal.
            printable = "".join(c if c.isprintable() else "?" for c in value)
            typer.echo(f"{label:<{width}}  {printable}")
