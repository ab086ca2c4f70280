"""Inference with more networks than fit in GPU memory at once."""

import copy
import threading

import torch

from overflight.core.arrays import Array
from overflight.inference.sliding_window import TileModel
from overflight.models.network import Network


class DevicePool:
    """Caches networks on `device` up to `budget_bytes`. The others are copied to it on demand, one at a time."""

    def __init__(self, device: torch.device, budget_bytes: int) -> None:
        self._device = device
        self._budget_bytes = budget_bytes
        self._resident_networks: dict[Network, Network] = {}
        self._transient_networks: dict[Network, Network] = {}
        self._lock = threading.Lock()

    @property
    def bytes_on_device(self) -> int:
        return sum(map(count_weight_bytes, (*self._resident_networks, *self._transient_networks)))

    def create_tile_model(self, network: Network, tile_shape: tuple[int, int]) -> TileModel:
        """Wrap `network`, in evaluation mode, for tiles of `tile_shape`. It is copied to the device on first use."""

        def score_tiles(tiles: Array) -> Array:
            with self._lock:
                return self._load_on_device(network).to_tile_model(tile_shape).score_tiles(tiles)

        return TileModel(score_tiles, tile_shape)

    def _load_on_device(self, network: Network) -> Network:
        if network not in self._resident_networks and network not in self._transient_networks:
            self._transient_networks.clear()
            fits_budget = self.bytes_on_device + count_weight_bytes(network) <= self._budget_bytes
            (self._resident_networks if fits_budget else self._transient_networks)[network] = copy.deepcopy(network).to(
                self._device
            )
        return (self._resident_networks | self._transient_networks)[network]

    def release_memory(self) -> None:
        """Free the device memory, including PyTorch's cache, so that other processes can use it."""
        self._resident_networks.clear()
        self._transient_networks.clear()
        torch.cuda.empty_cache()


def count_weight_bytes(network: Network) -> int:
    """Return the size in bytes of the parameters and buffers of `network`."""
    return sum(tensor.nbytes for tensor in network.state_dict().values())
