"""Network serialisation: ONNX export, and safetensors weights from which training can continue."""

import copy
import logging
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnxruntime.quantization import quantize_dynamic
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn

from overflight.core.arrays import Array
from overflight.core.errors import InputError
from overflight.inference.onnx_model import open_session
from overflight.models.families.vit import HybridViT
from overflight.models.network import Network, build_network
from overflight.models.settings import NetworkSettings

_INT8_SCALE_SUFFIX = ".int8_scale"


def save_weights(network: nn.Module, path: Path, *, fp16: bool = False, int8: bool = False) -> None:
    """Write the weights of `network` to `path` as safetensors.

    `fp16` stores kernels in 16 bits. `int8` stores the matrices of transformer blocks in 8 bits, with a scale per row.
    Statistics and biases need their range, and always stay float32.
    """
    tensors = {}
    for name, value in network.state_dict().items():
        value = value.cpu().contiguous()
        if int8 and value.ndim == 2 and ".transformer.blocks." in name:
            tensors[name + _INT8_SCALE_SUFFIX] = scale = value.abs().amax(dim=1, keepdim=True).clamp(min=1e-12) / 127
            tensors[name] = (value / scale).round().to(torch.int8)
        else:
            tensors[name] = value.half() if fp16 and value.ndim > 1 else value
    path.write_bytes(save(tensors))


def has_transformer(path: Path) -> bool:
    """Return whether `path` has transformer weights. A head on the pretrained transformer is saved without them."""
    with safe_open(path, "pt") as weights_file:
        return any(".transformer." in name for name in weights_file.keys())  # noqa: SIM118


def load_weights(path: Path) -> dict[str, Tensor]:
    """Read the file that `save_weights` wrote to `path`, and dequantise its int8 matrices."""
    tensors = load_file(path)
    return {
        name: value * tensors[name + _INT8_SCALE_SUFFIX] if name + _INT8_SCALE_SUFFIX in tensors else value
        for name, value in tensors.items()
        if not name.endswith(_INT8_SCALE_SUFFIX)
    }


log = logging.getLogger(__name__)
_EMBEDDING_STAGE_COUNT = 3
_MIN_AGREEMENT = 0.99
_MIN_INT8_AGREEMENT = 0.96
_TIE_TOLERANCE = 1e-3
"""Logits within this distance are a tie, which runtimes may break differently."""


def load_network(settings: NetworkSettings, output_count: int, weights_path: Path) -> Network:
    """Rebuild a network from `settings` and `weights_path`, in evaluation mode, without downloading anything."""
    weights = load_weights(weights_path)
    class_vectors = next((value.numpy() for name, value in weights.items() if name.endswith(".vectors")), None)
    network = build_network(
        settings, output_count, class_vectors, band_count=len(weights["mean"]), download_weights=False
    )
    network.load_state_dict(weights)
    return network.eval()


class _NetworkWithEmbedding(nn.Module):
    """Returns a student's logits, its embedding, and then each binary output.

    The embedding has the spatial means of the last CNN stages and of the last tokens.
    """

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        body = self.network.body
        stages: list[Any] = []
        tokens: list[Any] = []
        with ExitStack() as hooks:
            hooks.enter_context(
                body.get_submodule("encoder").register_forward_hook(lambda *hook_args: stages.extend(hook_args[2]))
            )
            if isinstance(body, HybridViT):
                embedding_dimension = body.embed_dim
                hooks.enter_context(
                    body.meaning.register_forward_hook(
                        lambda *hook_args: tokens.append(hook_args[1][0][:, -embedding_dimension:])
                    )
                )
            outputs = self.network.compute_outputs(*inputs)
        embedding = torch.cat(
            [feature_map.mean(dim=(2, 3)) for feature_map in stages[-_EMBEDDING_STAGE_COUNT:] + tokens], dim=1
        )
        return outputs.logits, embedding, *(() if outputs.binary is None else outputs.binary.split(1, dim=1))


class _BackboneWrapper(nn.Module):
    """Exposes only the transformer of a `vit`."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, tiles: Tensor) -> Tensor:
        return self.network.compute_tokens(tiles).half()


def export_onnx(
    network: Network, tiles: Array, path: Path, *, with_embedding: bool = False, int8: bool = False
) -> None:
    """Export `network` to `path` for the size of `tiles`, (tiles, height, width, bands) uint8, and verify it on them.

    Adaptive pooling requires a fixed size. `with_embedding` adds a student's embedding and binary outputs, and `int8`
    quantises matrix products. A network with a backbone is exported without it, and takes its tokens as a second input.
    """
    module, output_names = (
        (_NetworkWithEmbedding(network), ["logits", "summary", *network.binary_output_names])
        if with_embedding
        else (network, ["logits"])
    )
    examples = [network.prepare_inputs(tile[None]) for tile in tiles]
    export_and_verify(module, examples, output_names, path, fp16=True, int8=int8 and not network.backbone)


def export_backbone(network: Network, tile: Array, path: Path) -> None:
    """Export the transformer of the `vit` `network` to `path` in int8, for the size of `tile`, and verify it."""
    export_and_verify(_BackboneWrapper(network), [{"tiles": tile[None]}], ["tokens"], path, fp16=True, int8=True)


def export_and_verify(
    module: nn.Module,
    examples: Sequence[dict[str, Array]],
    output_names: list[str],
    path: Path,
    *,
    fp16: bool,
    int8: bool = False,
) -> None:
    """Export `module` to `path` for the input shapes of `examples`, and verify the file against PyTorch on them.

    `fp16` stores kernels in 16 bits, and `int8` also quantises matrix products. If verification fails, the next higher
    precision is tried.
    """
    module = module.cpu().eval()
    inputs = examples[0]
    tensors = tuple(map(torch.tensor, inputs.values()))
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module, tensors, input_names=list(inputs), output_names=output_names, verbose=False
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"the network cannot be exported to ONNX ({reason}). Change that layer.") from error
    assert program is not None
    # The exporter records each node's source file, which would leak local paths into the model.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    model = program.model_proto
    with torch.no_grad():
        results = [module(*map(torch.tensor, example.values())) for example in examples]
    expected = np.concatenate([(result[0] if isinstance(result, tuple) else result).numpy() for result in results])
    precisions: list[tuple[str, Callable[[onnx.ModelProto], onnx.ModelProto], float]] = [
        ("32", copy.copy, _MIN_AGREEMENT)
    ]
    if fp16:
        precisions.insert(0, ("16", _convert_to_fp16, _MIN_AGREEMENT))
    if int8:
        precisions.insert(0, ("8", lambda model: _convert_to_fp16(_quantise_to_int8(model, path)), _MIN_INT8_AGREEMENT))
    for bits, convert, min_agreement in precisions:
        path.write_bytes(convert(model).SerializeToString())
        session = open_session(path)
        actual = np.concatenate([session.run(None, example)[0] for example in examples])
        if (
            agreement := _compute_agreement(
                actual, expected, is_segmentation="tiles" in inputs and output_names[0] == "logits"
            )
        ) >= min_agreement:
            return
        log.warning("The %s-bit ONNX export matches PyTorch on only %.1f%% of outputs.", bits, 100 * agreement)
    raise InputError(
        f"the ONNX export matches PyTorch on {agreement:.1%} of outputs, below the minimum of {_MIN_AGREEMENT:.0%}. "
        "Choose another encoder."
    )


def _compute_agreement(actual: Array, expected: Array, *, is_segmentation: bool) -> float:
    """Return the fraction of `actual` that matches `expected`: by label if `is_segmentation`, else within 2%."""
    if not is_segmentation:
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
        return float(np.mean(np.abs(actual - expected) <= 0.02 * max(1, np.abs(expected).max())))
    if expected.shape[1] == 1:
        actual, expected = (np.concatenate([0 * logits, logits], axis=1) for logits in (actual, expected))
    selected_logits = np.take_along_axis(expected, actual.argmax(axis=1, keepdims=True), axis=1)[:, 0]
    return float(np.mean(np.isfinite(actual).all(axis=1) & (selected_logits >= expected.max(axis=1) - _TIE_TOLERANCE)))


def _quantise_to_int8(model: onnx.ModelProto, temporary_path: Path) -> onnx.ModelProto:
    """Return a copy of `model` with its constant-matrix products quantised. This overwrites `temporary_path`."""
    model = copy.deepcopy(model)
    del model.graph.value_info[:]  # The quantiser infers shapes again, and fails on the exporter's.
    logging.disable(logging.WARNING)
    try:
        # reduce_range selects 7-bit weights, since sums of 8-bit products overflow on x86 CPUs without VNNI.
        quantize_dynamic(
            model,
            temporary_path,
            ["MatMul"],
            per_channel=True,
            reduce_range=True,
            extra_options={"MatMulConstBOnly": True},
        )
    finally:
        logging.disable(logging.NOTSET)
    return onnx.load(temporary_path)


def _convert_to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy of `model` with float16 kernels. ONNX Runtime casts them to float32 when it loads the model."""
    model = copy.deepcopy(model)
    for weight in model.graph.initializer:
        values = onnx.numpy_helper.to_array(weight)
        name = weight.name
        if values.dtype == np.float32 and values.size > 1024 and np.abs(values).max() < np.finfo(np.float16).max:
            weight.CopyFrom(onnx.numpy_helper.from_array(values.astype(np.float16), f"{name}.half"))
            model.graph.node.insert(0, onnx.helper.make_node("Cast", [weight.name], [name], to=onnx.TensorProto.FLOAT))
    return model
