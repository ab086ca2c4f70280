"""Loading of trained members on the fastest available device."""

import shutil
from pathlib import Path
from typing import Any, Self

from overflight.core.user_code import is_import_path
from overflight.inference.member import WEIGHTS_FILENAME, read_member_record
from overflight.inference.onnx_model import NetworkLoader
from overflight.inference.sliding_window import TileModel

_GPU_MEMORY_FRACTION = 0.25
"""The fraction of GPU memory that weights may occupy. Activations need the rest."""


class MemberLoader:
    """Uses PyTorch on an NVIDIA GPU, and otherwise ONNX Runtime, which is faster on a CPU.

    Heads on a frozen backbone and user-defined networks always run in ONNX Runtime. As a context manager, it releases
    GPU memory on exit.
    """

    def __init__(self, token_cache: Path, *, write_cache: bool = False) -> None:
        """Heads on a frozen backbone read their tokens from `token_cache`, and add to it if `write_cache` is set."""
        # One thread per session, since callers predict one image per core.
        self.onnx_loader = NetworkLoader(1, token_cache, write_cache)
        self._pool: Any = None
        if shutil.which("nvidia-smi"):  # Avoids importing PyTorch on machines without a GPU.
            import torch

            if torch.cuda.is_available():
                from overflight.models.device_pool import DevicePool

                total_bytes = torch.cuda.get_device_properties(0).total_memory
                self._pool = DevicePool(torch.device("cuda"), int(_GPU_MEMORY_FRACTION * total_bytes))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._pool:
            self._pool.release_memory()

    def load_member(self, member_directory: Path) -> TileModel:
        """Load the member in `member_directory` for tiled inference."""
        record = read_member_record(member_directory)
        if not self._pool or record.backbone or is_import_path(record.settings["family"]):
            return self.onnx_loader.open_directory(member_directory).create_tile_model()
        from overflight.models.export import load_network
        from overflight.training.settings import MemberSettings

        output_count = 1 if record.specialty else len(record.classes)
        network = load_network(MemberSettings(**record.settings), output_count, member_directory / WEIGHTS_FILENAME)
        return self._pool.create_tile_model(network, record.tile)  # type: ignore[no-any-return]
