"""Writing a model's weights once, and its float32 graphs as ONNX that points at them."""

import hashlib
import json
import logging
import warnings
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir
import safetensors.torch
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, nn

from swath_infer.manifest import WEIGHTS

_STORED_TYPES = {"F16": ir.DataType.FLOAT16, "F32": ir.DataType.FLOAT}


def write_weights(folder: Path, state: Mapping[str, Tensor]) -> None:
    """Float16 stays float16, which loses nothing and halves the file."""
    stored = {
        name: value.float() if value.is_floating_point() and value.dtype != torch.half else value
        for name, value in state.items()
    }
    path = folder / WEIGHTS
    safetensors.torch.save_file({name: v.contiguous() for name, v in stored.items()}, path)
    path.chmod(folder.stat().st_mode & 0o666)


def hash_weights(state: Mapping[str, Tensor], prefix: str = "") -> str:
    """A hash of the values whose names start with `prefix`, whatever type they are stored in."""
    hasher = hashlib.sha256()
    for name in sorted(name for name in state if name.startswith(prefix)):
        hasher.update(f"{name}{list(state[name].shape)}".encode())
        hasher.update(state[name].float().contiguous().numpy().data)
    return hasher.hexdigest()


def write_graph(path: Path, half: nn.Module, inputs: Mapping[str, Tensor], output: str) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            half,
            kwargs=dict(inputs),
            input_names=list(inputs),
            output_names=[output],
            opset_version=20,
            optimize=False,  # It would fold weights into new tensors, to be stored a second time.
            verbose=False,
        )
    assert program is not None
    model = program.model
    passes.IdentityEliminationPass()(model)  # OpenVINO does not fold constants through one.
    passes.RemoveUnusedNodesPass()(model)
    _point_at_weights(model.graph, path.parent / WEIGHTS)
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the builder's paths in them.
        for value in node.outputs:
            value.metadata_props.clear()
    model.graph.metadata_props.clear()
    ir.save(model, path)


def _point_at_weights(graph: ir.Graph, weights: Path) -> None:
    """A safetensors file is an 8-byte length, a JSON index of that length, then the raw tensors."""
    with weights.open("rb") as file:
        index = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    for name, value in list(graph.initializers.items()):
        entry = index.get(name.removeprefix("model."))
        if entry is None or entry["dtype"] not in _STORED_TYPES:
            continue
        dtype, shape = _STORED_TYPES[entry["dtype"]], ir.Shape(entry["shape"])
        start, end = entry["data_offsets"]
        tensor = ir.ExternalTensor(
            weights.name, data_start + start, end - start, dtype, shape=shape, name=name
        )
        value.const_value, value.dtype = tensor, dtype
        if dtype != ir.DataType.FLOAT:
            uses = list(value.uses())
            cast = ir.node("Cast", [value], {"to": ir.DataType.FLOAT}, name=f"{name}.cast")
            cast.outputs[0].name = f"{name}.float32"
            graph.insert_before(graph[0], cast)
            for node, position in uses:
                node.replace_input_with(position, cast.outputs[0])
