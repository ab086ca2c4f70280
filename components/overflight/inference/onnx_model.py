"""ONNX Runtime sessions, and the exported segmentation networks and shared backbones that run in them."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from overflight.core.arrays import Array, ImageArray
from overflight.core.cpu import get_cpu_count
from overflight.core.files import hash_array, hash_file, write_file_atomically
from overflight.inference.member import BACKBONE_FILENAME, ONNX_FILENAME, MemberRecord, read_member_record
from overflight.inference.sliding_window import TileModel

_PROVIDERS = ("CUDAExecutionProvider", "DmlExecutionProvider", "CPUExecutionProvider")
_EMBEDDING_OUTPUT = "summary"


def open_session(path: Path, threads: int = 0) -> Any:
    """Open the ONNX file `path` on a GPU if available, and otherwise on the CPU. `threads=0` uses all cores."""
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or get_cpu_count()
    # Each network has its own thread pool. Idle pools that spin would take the cores from the busy one.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers = [name for name in _PROVIDERS if name in onnxruntime.get_available_providers()]
    return onnxruntime.InferenceSession(path, options, providers=providers)


_TOKEN_CACHE_BYTES = 128_000_000
"""Holds the tokens of a whole block, which the members of an ensemble predict sequentially."""


class Backbone:
    """A frozen transformer whose tokens are computed once per tile and shared by several heads. It is thread-safe."""

    def __init__(
        self, path: Path, threads: int = 0, cache_directory: Path | None = None, *, fills_cache: bool = False
    ) -> None:
        """Open an exported backbone.

        Args:
            path: The ONNX file.
            threads: The number of threads for one tile. 0 uses all cores.
            cache_directory: A token cache on disk, which other processes may have filled.
            fills_cache: Whether to write new tokens to `cache_directory`.
        """
        self.path = path
        self.hash = hash_file(path)
        self._cache_directory = cache_directory and cache_directory / self.hash[:16]
        self._fills_cache = fills_cache
        self._session = open_session(path, threads)
        self._shape = self._session.get_inputs()[0].shape[1:]
        self.tile: tuple[int, int] = self._shape[0], self._shape[1]
        cached_tile_count = _TOKEN_CACHE_BYTES // (2 * prod(self._session.get_outputs()[0].shape))
        self._get_memoised_tokens = lru_cache(max(cached_tile_count, 1))(self._load_tokens)

    def get_tokens(self, tile: ImageArray) -> Array:
        """Return the tokens of `tile`, (rows, columns, channels) float16."""
        return self._get_memoised_tokens(tile.tobytes())

    def ensure_cache_file(self, tile: ImageArray) -> Path:
        """Return the `.npy` file with the tokens of `tile`, and write it on a cache miss."""
        assert self._cache_directory
        path = self._cache_directory / f"{hash_array(tile)}.npy"
        if not path.exists():
            with write_file_atomically(path) as temporary_path:
                np.save(temporary_path, self._compute_tokens(tile))
        return path

    def _load_tokens(self, tile_bytes: bytes) -> Array:
        tile = np.frombuffer(tile_bytes, np.uint8).reshape(self._shape)
        if self._cache_directory:
            with suppress(FileNotFoundError):
                path = (
                    self.ensure_cache_file(tile)
                    if self._fills_cache
                    else self._cache_directory / f"{hash_array(tile)}.npy"
                )
                return np.asarray(np.load(path))
        return self._compute_tokens(tile)

    def _compute_tokens(self, tile: ImageArray) -> Array:
        return np.asarray(self._session.run(None, {"tiles": tile[None]})[0][0])


@dataclass(frozen=True)
class OnnxNetwork:
    """A whole network, or a head with its backbone."""

    session: Any
    backbone: Backbone | None = None

    @property
    def binary_outputs(self) -> tuple[str, ...]:
        """The names of the (1, 1, height, width) logit outputs that follow the class logits, such as `flood_water`."""
        return tuple(output.name for output in self.session.get_outputs()[1:] if output.name != _EMBEDDING_OUTPUT)

    def create_tile_model(self, embeddings: list[Array] | None = None) -> TileModel:
        """Wrap the network for sliding-window inference. A student appends each tile's embedding to `embeddings`."""
        _, height, width, _ = self.session.get_inputs()[0].shape
        output_names = [output.name for output in self.session.get_outputs()]
        binary_outputs = self.binary_outputs

        def score_tile(axes: tuple[int, ...], tile: ImageArray) -> Array:
            inputs = {"tiles": tile} | ({"tokens": self.backbone.get_tokens(tile)} if self.backbone else {})
            feed = {name: np.flip(value, axes)[None] for name, value in inputs.items()}
            outputs = dict(zip(output_names, self.session.run(None, feed), strict=True))
            if embeddings is not None:
                embeddings.append(outputs[_EMBEDDING_OUTPUT][0])
            channels = np.concatenate([outputs[name] for name in (output_names[0], *binary_outputs)], axis=1)
            return np.asarray(np.flip(channels, tuple(axis + 2 for axis in axes)))

        def score_tiles(axes: tuple[int, ...], tiles: Array) -> Array:
            logits = [score_tile(axes, tile) for tile in tiles]
            return logits[0] if len(logits) == 1 else np.concatenate(logits)

        return TileModel(
            partial(score_tiles, ()), (height, width), score_tiles if self.backbone else None, binary_outputs
        )


@dataclass(frozen=True)
class NetworkLoader:
    """Opens networks so that heads on the same backbone share one instance. The fields are passed to `Backbone`."""

    threads: int = 0
    cache: Path | None = None
    fills_cache: bool = False
    _backbones: dict[str, Backbone] = field(default_factory=dict)

    def open_network(self, record: MemberRecord, model_path: Path, backbone_path: Path) -> OnnxNetwork:
        """Open the network at `model_path`. `backbone_path` is read only if `record` has a backbone."""
        if record.backbone and record.backbone not in self._backbones:
            self._backbones[record.backbone] = Backbone(
                backbone_path, self.threads, self.cache, fills_cache=self.fills_cache
            )
        return OnnxNetwork(open_session(model_path, self.threads), self._backbones.get(record.backbone or ""))

    def open_directory(self, directory: Path) -> OnnxNetwork:
        """Open the network that training wrote to `directory`."""
        return self.open_network(
            read_member_record(directory), directory / ONNX_FILENAME, directory / BACKBONE_FILENAME
        )
