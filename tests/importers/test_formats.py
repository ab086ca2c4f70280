"""Importing shape labels, imagery that is not 8-bit RGB, large rasters, and overlapping images."""

import json
from collections import Counter
from functools import partial

import cv2
import numpy as np
import pytest
import rasterio
import shapely
from PIL import ExifTags, Image

from overflight.core.arrays import IGNORE
from overflight.core.errors import InputError
from overflight.core.scheme import Scheme
from overflight.data.images import read_photo
from overflight.data.masks import read_mask
from overflight.datasets.check import check_dataset
from overflight.datasets.dataset import load_dataset
from overflight.datasets.prepare import PrepareSettings, prepare_dataset
from overflight.datasets.prepared import PreparedSplit
from overflight.importers.formats.annotations import LabelOptions
from overflight.importers.formats.directories import read_any_format
from overflight.importers.importer import ImportOptions, import_dataset
from overflight.training.dataset import CropDataset
from overflight.training.samplers import sample_class_locations
from overflight.training.settings import MemberSettings
from support.layers import write_utm_layer
from support.samples import EXIF_STORAGE_TRANSFORMS, LAND_SCHEME, create_noise_image, create_random_mask, save_image
from support.stub_bundle import UTM_GEOREFERENCE, write_raster


def create_scheme(*names):
    return Scheme(classes=[{"name": name, "colour": [40 * index, 9, 9]} for index, name in enumerate(names)])


TOWN, ROADS = create_scheme("ground", "building", "road"), create_scheme("ground", "road")


def import_source(tmp_path, scheme, source=None, options=None, **label_options):
    reader = partial(read_any_format, label_options=LabelOptions(scheme, **label_options))
    imported = import_dataset(reader, source or tmp_path / "in", tmp_path / "out", scheme, options or ImportOptions())
    assert not imported.dataset.source_errors
    return load_dataset(tmp_path / "out")


def read_masks(dataset):
    return {
        sample.id: read_mask(dataset.directory / sample.mask, dataset.scheme)
        for sample in dataset.samples
        if sample.mask
    }


@pytest.mark.parametrize(("suffix", "crs"), [("geojson", "EPSG:4326"), ("gpkg", "EPSG:3857"), ("shp", "EPSG:2278")])
def test_import_dataset_large_raster_with_vector_labels_is_tiled_and_split(tmp_path, suffix, crs):
    pixels = create_noise_image(0, (2100, 600)) | 1
    pixels[:300] = 0
    write_raster(tmp_path / "in/town.tif", pixels, nodata=0)
    houses = [shapely.box(500_020, 3_299_000 + y, 500_040, 3_299_010 + y) for y in range(0, 800, 50)]
    write_utm_layer(tmp_path / f"in/a.{suffix}", houses, crs, Class=["Building"] * len(houses))
    write_utm_layer(
        tmp_path / f"in/roads.{suffix}", [shapely.LineString([(500_200, 3_298_000), (500_200, 3_301_000)])], crs
    )
    with pytest.raises(InputError, match="--line-width"):
        import_source(tmp_path, TOWN)
    dataset = import_source(tmp_path, TOWN, line_width=6)
    counts = sum(np.bincount(mask.ravel(), minlength=256) for mask in read_masks(dataset).values())
    assert counts[:3].sum() == 1800 * 600 and counts[1:3] == pytest.approx([len(houses) * 800, 1800 * 12], rel=0.01)
    assert {sample.split for sample in dataset.samples} == {"train", "val", "test"}
    assert not check_dataset(dataset).errors and not dataset.overlaps


def test_import_dataset_raster_mask_tiles_align_and_split_by_block(tmp_path):
    mask = cv2.resize(create_random_mask(0, LAND_SCHEME, ignore=False) % 3, (5000, 5000), interpolation=0)
    write_raster(tmp_path / "in/images/a.tif", np.dstack([mask * 80 + 9] * 3), compress="lzw")
    write_raster(tmp_path / "in/masks/a.tif", mask[..., None], compress="lzw")
    dataset = import_source(tmp_path, TOWN)
    assert sorted(Counter(Counter(sample.group for sample in dataset.samples).values()).items()) == [(4, 25)]
    assert len({(sample.group, sample.split) for sample in dataset.samples}) == 25
    for sample in dataset.samples[::9]:
        assert np.array_equal(
            read_photo(dataset.directory / sample.image)[..., 0] // 80, read_mask(dataset.directory / sample.mask, TOWN)
        )


def test_import_dataset_coco_and_labelme_polygons_give_equal_masks(tmp_path):
    expected = np.zeros((40, 48), np.uint8)
    expected[10:30], expected[15:25, 5:15] = 2, 1
    road, house = [0, 10, 48, 10, 48, 30, 0, 30], [5, 15, 15, 15, 15, 25, 5, 25]
    for name in ("coco", "labelme"):
        save_image(tmp_path / name / "photos/a.JPG", create_noise_image(0))
    coco = {
        "images": [{"id": 7, "file_name": "a.jpg", "height": 40, "width": 48}],
        "categories": [{"id": 1, "name": "road"}, {"id": 2, "name": "Buildings"}],
        "annotations": [
            {"image_id": 7, "category_id": category_id, "segmentation": [ring]}
            for category_id, ring in ((2, house), (1, road))
        ],
    }
    (tmp_path / "coco/instances.json").write_text(json.dumps(coco))
    shapes = [
        {"label": "building", "shape_type": "rectangle", "points": [[15, 25], [5, 15]]},
        {"label": "road", "shape_type": "polygon", "points": np.reshape(road, (-1, 2)).tolist()},
    ]
    labelme = {"imagePath": "..\\photos\\a.JPG", "imageHeight": 40, "imageWidth": 48, "shapes": shapes}
    (tmp_path / "labelme/photos/a.json").write_text(json.dumps(labelme))
    for name in ("coco", "labelme"):
        assert np.array_equal(read_masks(import_source(tmp_path, TOWN, tmp_path / name))["photos/a"], expected)
    assert (
        read_masks(import_source(tmp_path, TOWN, tmp_path / "coco", background="ignore"))["photos/a"][0] == IGNORE
    ).all()
    with pytest.raises(InputError, match="the label 'Buildings' is not a class"):
        import_source(tmp_path, ROADS, tmp_path / "coco")


@pytest.mark.parametrize("name", ["frame.png", "C:\\flights\\frame.png"])
def test_import_dataset_same_filenames_use_sibling_labels(tmp_path, name):
    for index in range(1, 6):
        save_image(tmp_path / f"source/{index}/frame.png", create_noise_image(index))
        road = {"label": "road", "shape_type": "rectangle", "points": [[0, 0], [index, 40]]}
        labels = {"imagePath": name, "imageHeight": 40, "imageWidth": 48, "shapes": [road]}
        (tmp_path / f"source/{index}/frame.json").write_text(json.dumps(labels))
    masks = read_masks(import_source(tmp_path, ROADS, tmp_path / "source"))
    assert [masks[f"{index}/frame"][0].sum() for index in range(1, 6)] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("form", ["0 and 255", "anti-aliased", "jpeg", "indices with ignore"])
def test_import_dataset_binary_masks_are_decoded(tmp_path, form):
    expected = np.zeros((40, 48), np.uint8)
    expected[:, 16:32] = 1
    stored = 255 * expected if form != "anti-aliased" else cv2.GaussianBlur(255 * expected, (3, 3), 0)
    if form == "indices with ignore":
        expected[:25] = IGNORE
        stored = expected
    save_image(tmp_path / "in/images/a.png", create_noise_image(0))
    save_image(tmp_path / f"in/masks/a.{'jpg' if form == 'jpeg' else 'png'}", stored)
    assert np.array_equal(read_masks(import_source(tmp_path, ROADS))["a"], expected)


@pytest.mark.parametrize(("count", "dtype"), [(1, np.uint16), (4, np.uint8), (8, np.uint16)])
def test_import_dataset_non_rgb_bands_reach_training_scaled(tmp_path, count, dtype):
    for index in range(3):
        values = np.random.default_rng(index).integers(20, 200 if dtype == np.uint8 else 4000, (80, 90, count), dtype)
        write_raster(
            tmp_path / f"in/images/{index}.tif",
            values,
            transform=UTM_GEOREFERENCE["transform"] @ rasterio.Affine.translation(100 * index, 0),
        )
        save_image(tmp_path / f"in/masks/{index}.png", np.uint8(values[..., 0] > values.mean()))
    dataset = import_source(tmp_path, ROADS)
    assert (dataset.bands.count, dataset.bands.dtype) == (count, dtype.__name__)
    assert (
        dataset.bands.limits is None
        if dtype == np.uint8
        else dataset.bands.limits[0] == pytest.approx((28, 3992), abs=8)
    )
    prepare_dataset(dataset, PrepareSettings(max_side=70), tmp_path / "prepared")
    train = PreparedSplit(tmp_path / "prepared/train")
    image, _ = CropDataset(train, sample_class_locations(train, 0), MemberSettings(family="fpn", crop=64), 0)[0]
    assert (image.shape, image.dtype, train.bands) == ((64, 64, count), np.uint8, dataset.bands)


@pytest.mark.parametrize("tagged_mask", [False, True])
@pytest.mark.parametrize("depth", [np.uint8, np.uint16])
def test_import_dataset_mask_aligns_for_all_exif_orientations(tmp_path, tagged_mask, depth):
    mask = create_random_mask(1, LAND_SCHEME, (40, 48), ignore=False) % 2
    image = np.dstack([mask * 255] * 3) if depth == np.uint8 else mask * np.uint16(4000) + 1
    for orientation, to_stored in EXIF_STORAGE_TRANSFORMS.items():
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        save_image(tmp_path / f"in/images/{orientation}.png", to_stored(image).copy(), exif=exif)
        save_image(
            tmp_path / f"in/masks/{orientation}.png",
            to_stored(mask).copy() if tagged_mask else mask,
            **{"exif": exif} if tagged_mask else {},
        )
    dataset = import_source(tmp_path, ROADS)
    for sample in dataset.samples:
        assert np.array_equal(
            read_photo(dataset.directory / sample.image, dataset.bands)[..., 0] > 0, read_masks(dataset)[sample.id]
        )


def generate_texture(seed, shape):
    return cv2.resize(
        create_noise_image(seed, (shape[0] // 6, shape[1] // 6)), shape[::-1], interpolation=cv2.INTER_CUBIC
    )


def test_import_dataset_overlapping_photos_are_grouped_and_leakage_reported(tmp_path):
    for site_index in range(8):
        texture = generate_texture(site_index, (160, 280))
        for name, image in (("a", texture[:, :180]), ("b", np.rot90(texture[:, 100:]) // 2 + 40)):
            save_image(tmp_path / f"in/images/{site_index}{name}.jpg", image.copy())
            save_image(tmp_path / f"in/masks/{site_index}{name}.png", np.uint8(image[..., 0] > 100))
    dataset = import_source(tmp_path, ROADS)
    assert sorted(dataset.overlaps) == [(f"{site_index}a", f"{site_index}b") for site_index in range(8)]
    assert len({(sample.id[0], sample.split, sample.group) for sample in dataset.samples}) == 8
    assert not check_dataset(dataset).overlaps
    (tmp_path / "splits.csv").write_text("id,split\n0a,train\n0b,test\n")
    report = check_dataset(import_source(tmp_path, ROADS, options=ImportOptions(tmp_path / "splits.csv")))
    assert report.has_leakage and "0a (train) and 0b (test)" in report.format_text() and not report.errors


def test_import_dataset_single_flight_line_is_cut_and_seam_images_are_dropped(tmp_path):
    line = generate_texture(0, (160, 2400))
    for index in np.random.default_rng(0).permutation(20):
        save_image(tmp_path / f"in/images/{index}.png", line[:, 110 * index : 110 * index + 200].copy())
        save_image(tmp_path / f"in/masks/{index}.png", np.eye(160, 200, dtype=np.uint8))
    dataset = import_source(tmp_path, ROADS)
    assert Counter(sample.split for sample in dataset.samples) == {"train": 12, "val": 3, "test": 3}
    assert not check_dataset(dataset).overlaps
    assert len(list((dataset.directory / "images").iterdir())) == 18
    assert import_source(tmp_path, ROADS).samples == dataset.samples


def test_import_dataset_real_spacenet_labels_pass_check(samples_directory, tmp_path):
    for scheme, raster, layer, options in (
        (ROADS, "RGB-PanSharpen_AOI_2_Vegas_img0.tif", "AOI_2_Vegas_img0.geojson", {"line_width": 4}),
        (create_scheme("ground", "building"), "sample_geotiff.tif", "geotiff_labels.geojson", {}),
    ):
        (source := tmp_path / raster).mkdir()
        (source / raster).symlink_to(samples_directory / "geo/spacenet" / raster)
        dataset = import_source(tmp_path, scheme, source, file=samples_directory / "geo/spacenet" / layer, **options)
        report = check_dataset(dataset)
        assert not report.errors and 0.02 < report.pixel_fractions[scheme.names[1]] < 0.25
    assert str(dataset.bands) == "1 band of uint16"
