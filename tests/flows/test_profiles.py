"""The `cpu` profile depends on the data and the time budget, not on the names of a dataset and its classes."""

import numpy as np
import pytest
from ruamel.yaml import YAML

from overflight.data.masks import write_mask
from overflight.datasets.dataset import Dataset, Sample
from overflight.datasets.statistics import measure_classes
from overflight.importers.importer import ImportResult
from overflight_flows.params import DatasetParams
from overflight_flows.profiles.render import BaseDataset, render_section
from overflight_flows.profiles.transformer_recipe import TEACHER_ENCODER
from support.samples import FLOOD_SCHEME, LAND_SCHEME, get_class_index, permute_scheme


def create_imported_dataset(directory, shape, road=40, images=100, scheme=LAND_SCHEME, pixel_m=None, other_shapes=()):
    grass_index, road_index = (get_class_index(scheme, "grass"), scheme.get_kind_indices("road")[-1])
    mask = np.full(shape, grass_index, np.uint8)
    mask[20 : 20 + road] = road_index
    write_mask(directory / "train.png", mask, scheme)
    samples = [
        Sample(str(n), "", "train.png" if n % 5 > 1 else "never read.png", ("val", "test", "train")[min(n % 5, 2)], "")
        for n in range(images)
    ]
    return ImportResult(
        Dataset(directory, scheme, samples, []), [], np.array([shape] * 3 + [*other_shapes]), pixel_m, ""
    )


def render_cpu_params(directory, shape, minutes=None, base=None, **options):
    text = render_section("cpu", create_imported_dataset(directory, shape, **options), base, None, minutes, "")
    return DatasetParams(**YAML(typ="safe").load(text))


def test_measure_classes_reads_only_train_masks(tmp_path):
    statistics = measure_classes(create_imported_dataset(tmp_path, (200, 300), road=10).dataset, (200, 300))
    road, water = get_class_index(LAND_SCHEME, "road"), get_class_index(LAND_SCHEME, "water")
    assert statistics.fractions[road] == 0.05 and statistics.widths[road] == pytest.approx(10, rel=0.3)
    assert (statistics.fractions[water], statistics.widths[water]) == (0, np.inf)


@pytest.mark.parametrize(
    ("shape", "options", "expected_max_side"),
    [
        ((900, 1200), {"road": 40}, 512),
        ((900, 1200), {"road": 10}, 768),
        ((900, 1200), {"road": 2}, 1024),
        ((600, 800), {"road": 2}, 800),
        ((900, 1200), {"other_shapes": [(500, 600), (1500, 2000)]}, None),
        ((1024, 1024), {}, None),
        ((1024, 1024), {"pixel_m": 0.3}, 512),
        ((2400, 2400), {"images": 10}, 512),
        ((256, 320), {}, None),
    ],
)
def test_select_max_side_preserves_thinnest_class_and_map_scale(tmp_path, shape, options, expected_max_side):
    assert render_cpu_params(tmp_path, shape, **options).prepare.max_side == expected_max_side


HEAD_NAMES = ["vit", "vit-fine", "vit-uniform", "vit-roads"]


@pytest.mark.parametrize(
    ("options", "expected_members", "start_member"),
    [
        ({"road": 40}, [*HEAD_NAMES, "vit-brief"], "vit"),
        ({"road": 40, "minutes": 5}, HEAD_NAMES, "vit"),
        ({"road": 40, "minutes": 1}, ["vit"], "vit"),
        ({"road": 4, "minutes": 8}, [*HEAD_NAMES, "road"], "vit"),
        ({"road": 4, "minutes": 8, "scheme": permute_scheme(LAND_SCHEME, 1)[0]}, [*HEAD_NAMES, "road"], "vit"),
        ({"road": 40, "images": 30_000}, ["fpn-wide", "fpn"], "fpn"),
    ],
)
def test_render_section_members_depend_on_classes_size_and_budget(tmp_path, options, expected_members, start_member):
    params = render_cpu_params(tmp_path, (256, 256), **options)
    assert (
        list(params.members) == expected_members
        and params.student.architecture == params.members[start_member].architecture
    )
    assert len({member.tokens for member in params.members.values() if member.tokens.stored}) <= 1


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_render_section_flood_scheme_gets_packaged_recipe(tmp_path, profile):
    imported = create_imported_dataset(tmp_path, (384, 512), scheme=FLOOD_SCHEME)
    params = DatasetParams(**YAML(typ="safe").load(render_section(profile, imported, None, None, None, "")))
    assert {member.encoder for member in params.members.values()} == {TEACHER_ENCODER}
    assert (params.student.family, params.student.outputs) == ("vit", ("flood_water", "building_border"))
    assert params.resample.tilt and params.resample.lighting
    assert not (params.repair.road.bridge or params.repair.water.bridge or params.classifiers or params.answerers)


def test_render_section_gpu_steps_follow_minutes(tmp_path):
    imported = create_imported_dataset(tmp_path, (384, 512), images=5000)
    short_steps, long_steps = (
        DatasetParams(**YAML(typ="safe").load(render_section("gpu", imported, None, None, minutes, ""))).student.steps
        for minutes in (5, 20)
    )
    assert long_steps == pytest.approx(4 * short_steps, rel=0.02)


def test_render_section_large_images_with_wide_classes_use_half_zoom(tmp_path):
    params = render_cpu_params(tmp_path, (1024, 1024))
    assert (params.members["vit"].tokens.side, params.members["vit"].crop) == (32, 192)
    assert params.student.architecture == params.members["vit"].architecture


def test_render_section_steps_grow_with_budget_up_to_epoch_limit(tmp_path):
    short_steps, long_steps, capped_steps, larger_budget_steps = (
        render_cpu_params(tmp_path, (384, 512), minutes, images=500).student.steps for minutes in (20, 80, 1e4, 1e5)
    )
    assert long_steps == pytest.approx(4 * short_steps, rel=0.1) and long_steps < capped_steps == larger_budget_steps
    # Caching the tokens takes a fixed time, so the step count is affine in the budget, not proportional.
    medium_steps = render_cpu_params(tmp_path, (384, 512), 40, images=500).student.steps
    assert long_steps - short_steps == pytest.approx(3 * (medium_steps - short_steps), rel=0.05)


@pytest.mark.parametrize(("scheme", "minutes"), [(LAND_SCHEME, 30), (FLOOD_SCHEME, 80)], ids=["land", "flood"])
def test_render_section_default_budget_depends_on_scheme(tmp_path, scheme, minutes):
    default, explicit, reduced = (
        render_cpu_params(tmp_path, (384, 512), n, scheme=scheme, images=500) for n in (None, minutes, 20)
    )
    assert default == explicit != reduced


def test_render_section_added_specialists_split_budget(tmp_path):
    single_steps, pair_steps = (
        render_cpu_params(tmp_path, (384, 512), 10, BaseDataset("old", None, added, {}), images=500).members["a"].steps
        for added in ({"a": "water"}, {"a": "water", "b": "forest"})
    )
    assert single_steps == pytest.approx(2 * pair_steps, rel=0.1)


@pytest.mark.parametrize(("images", "family", "view_count"), [(1000, "vit", 1), (30_000, "fpn", 4)])
def test_render_section_added_class_uses_vit_within_budget(tmp_path, images, family, view_count):
    params = render_cpu_params(tmp_path, (256, 256), base=BaseDataset("old", None, {"new": "water"}, {}), images=images)
    assert (params.members["new"].family, len(params.predict.get_member_settings("new").views)) == (family, view_count)


def test_render_section_heads_use_all_tta_views(tmp_path):
    predict = render_cpu_params(tmp_path, (256, 256), images=1000).predict
    assert len(predict.get_member_settings("vit").views) == 4


def test_render_section_base_members_keep_tta_views(tmp_path):
    base = BaseDataset("old", None, {"new": "water"}, {"vit": {"views": ("identity",)}})
    assert render_cpu_params(tmp_path, (384, 512), base=base).predict.get_member_settings("vit").views == ("identity",)


def test_render_section_uniform_tiles_have_narrower_scale_range(tmp_path):
    tiles, photos = (render_cpu_params(tmp_path, shape).resample.scales for shape in ((256, 256), (240, 320)))
    assert np.ptp(np.log(tiles)) < np.ptp(np.log(photos))
