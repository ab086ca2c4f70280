"""Importing the irregular layouts and encodings that labelling tools and publishers produce."""

import base64
import io
import json
import shutil
from functools import partial

import cv2
import numpy as np
import pytest
import rasterio
import shapely
from PIL import Image
from pycocotools import mask as run_lengths

from overflight.core.arrays import IGNORE
from overflight.core.errors import InputError
from overflight.core.scheme import Scheme
from overflight.data.masks import read_mask
from overflight.datasets.check import check_dataset
from overflight.demo.scenes import write_bdci, write_floodnet
from overflight.importers.formats.annotations import LabelOptions
from overflight.importers.formats.bdci import read_bdci
from overflight.importers.formats.directories import read_any_format
from overflight.importers.formats.floodnet import read_floodnet
from overflight.importers.importer import ImportOptions, import_dataset
from support.layers import write_utm_layer
from support.samples import FLOOD_SCHEME, LAND_SCHEME, create_noise_image, save_image
from support.stub_bundle import UTM_GEOREFERENCE, write_raster

CLASSES = [{"name": "ground", "colour": "#000000"}, {"name": "water", "colour": "#FF0000"}]
WATER_SCHEME = Scheme(classes=CLASSES)
THREE_CLASS_SCHEME = Scheme(classes=[*CLASSES, {"name": "house", "colour": "#00FFFF"}])
WATER_MASK = np.zeros((40, 48), np.uint8)
WATER_MASK[10:30, 12:36] = 1


@pytest.fixture
def importer(tmp_path):
    def import_source(scheme=WATER_SCHEME, source="in", table=None, reader=None, **label_options):
        if table:
            (tmp_path / "splits.csv").write_text(table)
        options = ImportOptions(table and tmp_path / "splits.csv")
        reader = reader or partial(read_any_format, label_options=LabelOptions(scheme, **label_options))
        imported = import_dataset(reader, tmp_path / source, tmp_path / "out", scheme, options)
        dataset = imported.dataset
        masks = {
            sample.id: read_mask(dataset.directory / sample.mask, scheme) for sample in dataset.samples if sample.mask
        }
        return masks, "\n".join(imported.notes), dataset

    return import_source


def write_images(directory, names="a", suffix=".jpg"):
    for index, name in enumerate(names):
        save_image(directory / f"{name}{suffix}", create_noise_image(index))


@pytest.mark.parametrize(
    ("dtype", "nodata"), [("float64", -9999), ("float32", np.nan), ("int16", -1), ("uint32", 7), ("int64", -5)]
)
def test_import_dataset_any_mask_dtype_ignores_nodata(importer, tmp_path, dtype, nodata):
    write_images(tmp_path / "in/images")
    values = WATER_MASK.astype(dtype)
    values[0] = nodata
    write_raster(tmp_path / "in/masks/a.tif", values[..., None], nodata=nodata)
    masks, notes, _ = importer()
    assert np.array_equal(masks["a"][1:], WATER_MASK[1:]) and (masks["a"][0] == IGNORE).all() and "nodata" in notes


@pytest.mark.parametrize("hidden", [0, 255])
def test_import_dataset_transparent_mask_pixels_are_background(importer, tmp_path, hidden):
    write_images(tmp_path / "in/images")
    save_image(
        tmp_path / "in/masks/a.png",
        np.dstack([np.where(WATER_MASK, 255, hidden)] * 3 + [255 * WATER_MASK]).astype(np.uint8),
    )
    masks, notes, _ = importer()
    assert np.array_equal(masks["a"], WATER_MASK) and "Transparent pixels of masks are 'ground'" in notes


def test_import_dataset_near_colour_is_matched_and_blurred_mask_is_reported(importer, tmp_path):
    write_images(tmp_path / "in/images", "ab")
    coloured = THREE_CLASS_SCHEME.palette[2 * WATER_MASK]
    save_image(tmp_path / "in/masks/b.png", cv2.resize(cv2.resize(coloured, (17, 13)), (48, 40)))
    coloured[15, 15] = 0, 254, 255
    save_image(tmp_path / "in/masks/a.png", coloured)
    masks, notes, dataset = importer(THREE_CLASS_SCHEME)
    assert np.array_equal(masks["a"], 2 * WATER_MASK) and "slightly off" in notes
    assert "resized smoothly. Resize it by nearest" in dataset.source_errors[0]


def test_import_dataset_misaligned_mask_error_names_offset(importer, tmp_path):
    for name, shift in (("a", 0), ("b", 30)):
        write_raster(tmp_path / f"in/images/{name}.tif", create_noise_image(shift))
        write_raster(
            tmp_path / f"in/masks/{name}.tif",
            WATER_MASK[..., None],
            transform=UTM_GEOREFERENCE["transform"] @ rasterio.Affine.translation(shift, 0),
        )
    [error] = importer()[2].source_errors
    assert "masks/b.tif: it lies 30 pixels (15" in error


def write_coco(directory, annotations, names="a"):
    write_images(directory, names)
    content = {
        "images": [
            {"id": image_id, "file_name": f"{name}.jpg", "height": 40, "width": 48}
            for image_id, name in enumerate(names)
        ],
        "categories": [{"id": 1, "name": "water"}, {"id": 2, "name": "house"}],
        "annotations": [{"image_id": 0, "category_id": 1} | annotation for annotation in annotations],
    }
    (directory / "labels.json").write_text(json.dumps(content))


def test_import_dataset_coco_rle_is_decoded_and_crowd_is_ignored(importer, tmp_path):
    ring = WATER_MASK.copy()
    ring[15:20, 15:20] = 0
    packed = run_lengths.encode(np.asfortranarray(ring))
    crowd = {"size": [40, 48], "counts": [0, 40, 40 * 47]}
    write_coco(
        tmp_path / "in",
        [{"segmentation": packed | {"counts": packed["counts"].decode()}}, {"segmentation": crowd, "iscrowd": 1}],
    )
    masks, notes, _ = importer()
    assert np.array_equal(masks["a"][:, 1:], ring[:, 1:]) and (masks["a"][:, 0] == IGNORE).all() and "crowds" in notes


def test_import_dataset_unannotated_images_are_counted_or_unlabelled(importer, tmp_path):
    write_coco(tmp_path / "in", [{"segmentation": [[12, 10, 36, 10, 36, 30, 12, 30]]}], "abc")
    masks, notes, _ = importer()
    assert len(masks) == 3 and "2 images have no annotation" in notes and "--unannotated unlabelled" in notes
    assert importer(unannotated="unlabelled")[0].keys() == {"a"}


def test_rasterize_shapes_self_intersecting_polygon_keeps_inner_shape(importer, tmp_path):
    house = {"segmentation": [[1, 16, 9, 16, 9, 24, 1, 24]], "category_id": 2}
    write_coco(tmp_path / "in", [{"segmentation": [[0, 0, 48, 40, 48, 0, 0, 40]]}, house])
    assert np.bincount(importer(THREE_CLASS_SCHEME)[0]["a"].ravel()).tolist()[1:] == [
        pytest.approx(960 - 64, abs=10),
        64,
    ]


def test_import_dataset_labelme_masks_and_yolo_polygons_are_rasterized(importer, tmp_path):
    write_images(tmp_path / "labelme")
    Image.fromarray(np.ones((20, 24), np.uint8)).save(encoded := io.BytesIO(), "PNG")
    shape = {
        "label": "water",
        "shape_type": "mask",
        "points": [[12, 10], [35, 29]],
        "mask": base64.b64encode(encoded.getvalue()).decode(),
    }
    labels = {"imagePath": "a.jpg", "imageHeight": 40, "imageWidth": 48, "shapes": [shape]}
    (tmp_path / "labelme/a.json").write_text(json.dumps(labels))
    assert np.array_equal(importer(source="labelme")[0]["a"], WATER_MASK)

    for split, line in (("train", "1 0.25 0.25 0.75 0.25 0.75 0.75 0.25 0.75\r\n"), ("valid", "")):
        write_images(tmp_path / f"yolo/{split}/images")
        (tmp_path / f"yolo/{split}/labels").mkdir()
        (tmp_path / f"yolo/{split}/labels/a.txt").write_text(line)
    (tmp_path / "yolo/data.yaml").write_text("names: {0: house, 1: water}")
    masks = importer(THREE_CLASS_SCHEME, "yolo", background="ground")[0]
    assert np.array_equal(masks["train/images/a"], WATER_MASK) and not masks["valid/images/a"].any()


def test_read_vector_labels_infers_class_attribute_for_single_raster(importer, tmp_path):
    write_raster(tmp_path / "a.tif", create_noise_image(0))
    write_raster(tmp_path / "other.tif", create_noise_image(1))
    boxes = [shapely.box(500_006, 3_299_985, 500_018, 3_299_995), shapely.box(500_000, 3_299_980, 500_004, 3_299_984)]
    write_utm_layer(tmp_path / "labels.gpkg", boxes, UTM_GEOREFERENCE["crs"], cover=["water", "ground"])
    masks, notes, _ = importer(source="a.tif", file=tmp_path / "labels.gpkg")
    assert masks.keys() == {"a"} and np.array_equal(masks["a"], WATER_MASK) and "the attribute 'cover'" in notes
    write_utm_layer(tmp_path / "mixed.gpkg", boxes, UTM_GEOREFERENCE["crs"], cover=["lake", "ground"])
    with pytest.raises(InputError, match="--label-field cover"):
        importer(source="a.tif", file=tmp_path / "mixed.gpkg")


@pytest.mark.parametrize(
    ("image", "masks"),
    [
        ("images/{}.jpg", ["groundtruth/{}.png"]),
        ("ImagesPNG/{}.png", ["MasksPNG/{}.png"]),
        ("2_Ortho_RGB/top_{}_RGB.tif", ["5_Labels_all/top_{}_label.tif"]),
        ("JPEGImages/{}.jpg", ["SegmentationClass/{}.png", "SegmentationObject/{}.png"]),
        ("output/{}.jpg", ["output/{}_m.png"]),
    ],
)
def test_read_mask_directories_pairs_published_layouts(importer, tmp_path, image, masks):
    for index in range(3):
        save_image(tmp_path / "in" / image.format(index), create_noise_image(index))
        for factor, mask in enumerate(masks):
            save_image(tmp_path / "in" / mask.format(index), WATER_MASK * (1 + 5 * factor))
    imported_masks, _, dataset = importer()
    assert (
        len(imported_masks) == 3
        and not dataset.source_errors
        and all(np.array_equal(mask, WATER_MASK) for mask in imported_masks.values())
    )


def test_read_mask_directories_ambiguous_pairing_error_lists_options(importer, tmp_path):
    write_images(tmp_path / "in/flight")
    for directory in ("first", "second", "third"):
        save_image(tmp_path / f"in/{directory}/a.png", WATER_MASK)
    with pytest.raises(InputError, match=r"--images flight --masks first, or .* second, or .* third"):
        importer()


def test_apply_split_table_handles_exclusions_set_column_and_leading_zeros(importer, tmp_path):
    write_images(tmp_path / "in/north/images", ["0040", "0041", "0042", "0043", "0044"])
    for index in range(40, 44):
        save_image(tmp_path / f"in/north/masks/00{index}.png", WATER_MASK)
    _, notes, dataset = importer(
        table="id,set,pilot\n0040.jpg,test,A\n41,val,A\nnorth/0042,exclude,A\n0044,exclude,A\n"
    )
    assert {sample.id: sample.split for sample in dataset.samples} == {
        "north/0040": "test",
        "north/0041": "val",
        "north/0043": "train",
    }
    assert "excludes 2 images" in notes and "not used: pilot" in notes and not dataset.source_errors


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_check_dataset_flipped_duplicate_across_splits_is_leakage(importer, tmp_path, suffix):
    texture = cv2.resize(create_noise_image(0, (20, 24)), (192, 160), interpolation=cv2.INTER_CUBIC)
    for name, image in (
        ("train/images/a.png", texture),
        (f"test/images/b.{suffix}", texture[:, ::-1]),
        ("val/images/c.png", create_noise_image(1, (160, 192))),
    ):
        save_image(tmp_path / "in" / name, image.copy())
        save_image(tmp_path / "in" / f"{name.replace('images', 'masks')[:-3]}png", np.eye(160, 192, dtype=np.uint8))
    report = check_dataset(importer()[2])
    assert report.has_leakage and any("same image" in error for error in report.errors) == (suffix == "png")
    assert "every labelled image of test overlaps" in report.errors[-1]


def test_read_floodnet_several_releases_are_deduplicated(importer, tmp_path):
    write_floodnet(tmp_path / "in/Supervised", (3, 1, 1))
    shutil.rmtree(tmp_path / "in/Supervised/Questions")
    for name in ("1000", "2000"):
        write_images(tmp_path / "in/Track 1/Train/Labeled/Flooded/image", [name])
        save_image(tmp_path / f"in/Track 1/Train/Labeled/Flooded/mask/{name}_lab.png", WATER_MASK)
    write_images(tmp_path / "in/Track 1/Train/Unlabeled/image", ["1001"])
    masks, _, dataset = importer(FLOOD_SCHEME, reader=read_floodnet)
    assert len(masks) == len(dataset.samples) == 6 and masks["1000"].shape == (96, 128) and not dataset.source_errors
    assert {sample.id for sample in dataset.samples if sample.label == "flooded"} == {"1000", "2000"}


@pytest.mark.parametrize("source", ["zips", "train_data.zip"])
def test_import_dataset_bdci_nested_zips_are_extracted(importer, tmp_path, source):
    write_bdci(tmp_path / "plain", 4)
    for name in ("img_train", "lab_train"):
        shutil.make_archive(tmp_path / "zips" / name, "zip", tmp_path / "plain", name)
    shutil.make_archive(tmp_path / "train_data", "zip", tmp_path / "zips")
    assert len(importer(LAND_SCHEME, source, reader=read_bdci)[0]) == 4
    assert len(list((tmp_path / "zips").iterdir())) == 2
