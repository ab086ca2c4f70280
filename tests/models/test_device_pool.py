import numpy as np
import torch

from overflight.models.device_pool import DevicePool, count_weight_bytes
from overflight.models.network import build_network
from overflight.models.settings import NetworkSettings
from support.samples import TINY_NETWORK, create_noise_image


def test_device_pool_over_budget_loads_one_at_a_time_and_releases_all():
    networks = [build_network(NetworkSettings(family="fpn", **TINY_NETWORK), 3).eval() for _ in range(5)]
    network_bytes = count_weight_bytes(networks[0])
    pool = DevicePool(torch.device("cpu"), 2 * network_bytes)
    models = [pool.create_tile_model(network, (64, 64)) for network in networks]
    assert pool.bytes_on_device == 0
    tiles = create_noise_image(0, (64, 64))[None]
    for model, network in 2 * list(zip(models, networks, strict=True)):
        assert np.array_equal(model.score_tiles(tiles), network.to_tile_model((64, 64)).score_tiles(tiles))
        assert pool.bytes_on_device <= 3 * network_bytes
    pool.release_memory()
    assert pool.bytes_on_device == 0
