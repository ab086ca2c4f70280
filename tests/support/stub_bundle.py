"""A real bundle whose network is one convolution that maps class colours to classes, so its output is known."""

import numpy as np
import onnx
import rasterio
from onnx import TensorProto, helper, numpy_helper

from overflight.analysis.flood import FLOOD_OUTPUT, MASK_THRESHOLD, CoverRule, FloodRules
from overflight.analysis.instances import InstanceThresholds
from overflight.analysis.ood import OODDetector
from overflight.analysis.thresholds import (
    OOD_DETECTOR_FILENAME,
    Calibration,
    FloodAreaThresholds,
    RoadThresholds,
    StateThresholds,
    UncertaintyThresholds,
)
from overflight.bundle.build import write_bundle
from overflight.bundle.manifest import BundleManifest
from overflight.core.categories import get_countable_categories
from overflight.data.bands import RGB
from overflight.inference.bands import BUILDING_BORDER, FLOOD_WATER
from overflight.inference.ensemble import EnsembleSpec, MemberSpec
from overflight.inference.member import MemberRecord
from overflight.inference.settings import FuseSettings, TTASettings
from overflight.postprocessing.settings import RepairSettings
from support.samples import FLOOD_SCHEME

TILE_SHAPE = (64, 96)
UTM_GEOREFERENCE = {"crs": "EPSG:32615", "transform": rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 3_300_000)}


def get_stub_palette(scheme):
    """Return the palette of `scheme`, lightened so that no colour equals the black of a nodata collar."""
    return scheme.palette // 4 * 3 + 40


LAKE_COLOUR, BORDER_COLOUR = (
    get_stub_palette(FLOOD_SCHEME)[FLOOD_SCHEME.names.index(name)] - np.uint8(6)
    for name in ("water", "building non-flooded")
)
"""Shades of water and of a dry roof, which only the stub's binary outputs distinguish from those classes."""
ALL_OUTPUTS = (FLOOD_WATER, BUILDING_BORDER)
OOD_DETECTOR = OODDetector(np.float32([0, 200, 0]), np.float32([1e6, 80, 1e6]), np.zeros((0, 3)), np.float32([0.5]))
"""A tile's distance exceeds 1 if its mean green is under 120, as where the background class replaces grass."""


def render_mask(mask, scheme=FLOOD_SCHEME):
    return get_stub_palette(scheme)[mask]


def _build_network(scheme, blur, outputs):
    """`flood_water` is 1 on wet classes except `LAKE_COLOUR`, and `building_border` is 1 on `BORDER_COLOUR`."""
    centres = get_stub_palette(scheme)[: len(scheme.classes)].astype(np.float32)
    kernel = np.broadcast_to(centres[..., None, None] / 50 / blur**2, (*centres.shape, blur, blur))
    weights = {"kernel": kernel, "bias": -(centres**2).sum(axis=1) / 100, "axes": np.array([2, 3])}
    nodes = [
        helper.make_node("Cast", ["tiles"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Transpose", ["floats"], ["planes"], perm=[0, 3, 1, 2]),
        helper.make_node("Conv", ["planes", "kernel", "bias"], ["logits"], pads=[blur // 2] * 4),
        helper.make_node("ReduceMean", ["planes", "axes"], ["summary"], keepdims=0),
    ]

    def add_colour_match(name, colour):
        """Add the output `name`, a logit of 8 on pixels of `colour` and far below 0 on others."""
        weights[f"{name} colour"] = np.float32(colour).reshape(1, 3, 1, 1)
        nodes.append(helper.make_node("Sub", ["planes", f"{name} colour"], [f"{name} offset"]))
        nodes.append(helper.make_node("ReduceL1", [f"{name} offset", "channel axis"], [f"{name} distance"]))
        nodes.append(helper.make_node("Sub", ["eight", f"{name} distance"], [name]))

    if outputs:
        weights |= {"channel axis": np.array([1]), "eight": np.array(8, np.float32)}
    if BUILDING_BORDER in outputs:
        add_colour_match(BUILDING_BORDER, BORDER_COLOUR)
    if FLOOD_WATER in outputs:
        add_colour_match("lake", LAKE_COLOUR)
        is_wet = np.isin(range(len(centres)), scheme.surface_water_indices)
        weights["wet kernel"] = np.float32(np.where(is_wet, 8, -8)).reshape(1, -1, 1, 1)
        nodes += [
            helper.make_node("Softmax", ["logits"], ["probabilities"], axis=1),
            helper.make_node("Conv", ["probabilities", "wet kernel"], ["wet"]),
            helper.make_node("Neg", ["lake"], ["not lake"]),
            helper.make_node("Min", ["wet", "not lake"], [FLOOD_WATER]),
        ]
    graph = helper.make_graph(
        nodes,
        "colours",
        [helper.make_tensor_value_info("tiles", TensorProto.UINT8, (1, *TILE_SHAPE, 3))],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("logits", "summary", *outputs)],
        [numpy_helper.from_array(value, name) for name, value in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def create_calibration(scheme, neck=0, outputs=(), *, is_scale_robust=True):
    flood_area = FloodAreaThresholds() if FLOOD_WATER in outputs else None
    flood = FloodRules(
        method=FLOOD_OUTPUT if flood_area else MASK_THRESHOLD, mask=CoverRule(measure="classes", threshold=0.01)
    )
    max_border = 50 if BUILDING_BORDER in outputs else None
    return Calibration(
        things=dict.fromkeys(
            get_countable_categories(scheme),
            InstanceThresholds(neck=neck, min_area=9, min_edge_area=9, max_border=max_border),
        ),
        states=StateThresholds(flood_area=flood_area, is_scale_robust=is_scale_robust),
        doubt=UncertaintyThresholds(max_water=0.5 if flood_area else 0.1),
        road=RoadThresholds(),
        flood=flood if scheme.flooded_indices else None,
        max_distance=99,
        answerers={},
    )


def create_stub_bundle(
    directory,
    scheme=FLOOD_SCHEME,
    *,
    blur=1,
    repair=None,
    neck=0,
    rules=None,
    outputs=(),
    max_distance=99,
    is_scale_robust=True,
    **manifest_overrides,
):
    parts_directory = directory.with_name(f"{directory.name} parts")
    parts_directory.mkdir(parents=True, exist_ok=True)
    onnx.save(_build_network(scheme, blur, outputs), parts_directory / "model.onnx")
    OOD_DETECTOR.save_npz(parts_directory / OOD_DETECTOR_FILENAME)
    hashes = dict.fromkeys(("data", "code", "key"), "")
    record = MemberRecord(
        classes=scheme.names, specialty=None, tile=TILE_SHAPE, settings={}, seed=0, history=[], **hashes
    )
    student = EnsembleSpec(
        members={"student": MemberSpec(record=record, views=TTASettings(views="identity"))},
        fuse=FuseSettings(voting="soft"),
        repair=repair or RepairSettings(),
    )
    calibration = create_calibration(scheme, neck, outputs, is_scale_robust=is_scale_robust)
    calibration.max_distance = max_distance
    calibration.things = {name: thresholds.model_copy(update=rules) for name, thresholds in calibration.things.items()}
    manifest_fields = {
        "name": "painted",
        "data_hash": "0",
        "bands": RGB,
        "max_side": 256,
        "ground_resolution": 0.5,
        "scores": {},
    } | manifest_overrides
    bundle_manifest = BundleManifest(
        scheme=scheme, student=student, ensemble=None, calibration=calibration, **manifest_fields
    )
    write_bundle(
        directory,
        bundle_manifest,
        {
            "student/model.onnx": parts_directory / "model.onnx",
            OOD_DETECTOR_FILENAME: parts_directory / OOD_DETECTOR_FILENAME,
        },
        "",
    )
    return directory


def create_street_mask(shape=(120, 160), *, flooded=True):
    """Return a mask of grass, a road, a car and three houses. `flooded` floods two houses and half the road."""
    get_class_index, mask = FLOOD_SCHEME.names.index, np.full(shape, FLOOD_SCHEME.names.index("grass"), np.uint8)
    mask[50:60] = get_class_index("road non-flooded")
    mask[53:57, 100:108] = get_class_index("vehicle")
    for left in (10, 40, 120):
        mask[10:30, left : left + 20] = get_class_index(
            "building flooded" if flooded and left < 80 else "building non-flooded"
        )
    if flooded:
        mask[50:60, :80], mask[70:110, 10:70] = get_class_index("road flooded"), get_class_index("water")
    return mask


def write_raster(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    profile = {"height": pixels.shape[0], "width": pixels.shape[1], "count": pixels.shape[2], "dtype": pixels.dtype}
    with rasterio.open(path, "w", **{"driver": "GTiff"} | profile | UTM_GEOREFERENCE | options) as raster:
        raster.write(np.moveaxis(pixels, -1, 0))
    return path
