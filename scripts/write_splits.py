"""Write the split tables behind docs/results.md, and copy the images that they use from the published sets.

    python scripts/write_splits.py DATA

It writes `floodnet-groups.csv`, `flood-area-groups.csv`, `dubai-groups.csv`, `whdld-groups.csv` and `whdld.yaml` into
DATA. With `--floodnet FOLDER` or `--whdld FOLDER` it also copies the images of that set which the tables name.
"""

import argparse
import json
import shutil
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from PIL import Image, ImageOps

from overflight.data.paths import find_files
from overflight.data.tables import write_csv

# Photos that are joined by "+" overlap on the ground, or are near copies, and so are one group.
FLOODNET = {
    "train": """
        6430+ 6431 6498 6512+ 6513 6533+ 6535+ 6537 6540+ 6563+ 6564 6574+ 6992+ 6994 6580+ 6997+ 10840 6614+ 6615+
        6618+ 6620+ 6623 6646+ 6647+ 6649 6656 6667 6673 6681 6685 6703+ 6704+ 6706+ 6707+ 7282+ 7485+ 7488 6716+
        7240+ 7243+ 7317+ 7321+ 7362+ 7364+ 7414+ 7473 6727+ 6728+ 6731+ 6734+ 6735+ 6742+ 6747+ 6750+ 6754+ 6755+
        6760+ 6764 6802+ 6819 6804 6812+ 6813 6824 6829 6842+ 6843 6914 6924 6933 6938 6955+ 6956+ 6957 6960+ 7194+
        7195 6976 6978 6982 6999 7003 7011 7014 7018 7024 7033 7045+ 7046 7064+ 7071+ 7072+ 7077+ 7078+ 7081+ 7083+
        7088+ 7094+ 7096+ 7098+ 7100+ 7102+ 7103+ 7107+ 7109+ 7115+ 7118+ 7121+ 7123+ 7124+ 8589+ 8594+ 8597+ 8600+
        8603+ 8638 7128+ 7130+ 7131+ 7132 7170 7178 7199 7219 7222 7225 7298 7357+ 7463 7428 7434 7466 7587 7594 7643+
        7646+ 7650+ 7692+ 7697+ 7749+ 7751+ 7752+ 7820 7654+ 7655+ 7664+ 7665+ 7671+ 7672+ 7674+ 7675+ 7706+ 7709+
        7711+ 7712+ 7713+ 7717+ 7718+ 7720+ 7721+ 7724+ 7726+ 7727+ 7774+ 7775+ 7777+ 7787+ 7788+ 7789+ 7791+ 7852+
        7858+ 7862+ 7864+ 7867+ 7931+ 7932+ 7939+ 7944+ 7945+ 7948+ 7951+ 7954+ 8015+ 8016+ 8020+ 8051 7764+ 7806+
        7808+ 7810+ 7815+ 7816+ 7828+ 7829+ 7831+ 7882+ 7884+ 7892+ 7893+ 7894+ 7905+ 7907+ 7909+ 7914+ 7917+ 7918+
        7967+ 7971+ 7972+ 7973+ 7979+ 7980+ 7981+ 7982+ 7989+ 7998+ 7999+ 8063+ 8068+ 8074+ 8075+ 8086+ 8087+ 8094+
        8096+ 8151+ 8153+ 8157+ 8159+ 8161+ 8165+ 8172+ 8306+ 8334+ 8336+ 8350+ 8351+ 8352+ 8355+ 8374+ 8375 7872 7879
        8033+ 8038+ 8039 8117+ 8119 8210+ 8212+ 8216+ 8217+ 8253+ 8256+ 8260+ 8298+ 8342 8330 8361 8379+ 8385+ 8386+
        8387+ 8388+ 8393+ 8394+ 8398+ 8405+ 8407+ 8408+ 8409+ 8411+ 8412+ 8413+ 8415+ 8418+ 8422+ 8424+ 8426+ 8427+
        8429+ 8431+ 8436+ 8437+ 8443+ 8507+ 8510+ 8538+ 8550+ 8552+ 8556+ 8658 8922+ 8924+ 8927+ 8928+ 8929+ 8940+
        8951+ 8956+ 8957+ 8962+ 8966+ 8967+ 8968+ 8969+ 8971+ 8977+ 8984 9036 9061 9069+ 9070+ 9093+ 9095 9074 9105+
        9106 9162+ 9287 9343+ 9345+ 9349+ 9351+ 9353 9796+ 9797 9884 10175 10176 10180 10182 10806 10811 10817 10819
    """,
    "val": """
        6365+ 6368+ 6369+ 6370 6411+ 6413+ 6463+ 6464+ 6465 6437 6447 6651 6654 6692+ 6693+ 7289 6964 6974 7160+ 7162+
        7165+ 7181+ 7183+ 7184+ 7185+ 7186+ 7188+ 8221+ 8229+ 8230+ 8232+ 8247+ 8249+ 8264 7192 7261 7273 7523+ 7524
        7768 8137+ 8138+ 8184+ 8185 8240+ 8242+ 8243+ 8244+ 8267+ 8269+ 8286+ 8288+ 8317+ 8318+ 8319+ 8320+ 8322+
        8366+ 8368 8479+ 8482+ 8488+ 8490+ 8492+ 8496 8500+ 8501+ 8521+ 8522+ 8524+ 8527+ 8528+ 8529 8821+ 8822 9040
        9047 9365 10165+ 10166 10566
    """,
    "test": """
        6359 6379+ 6381 6477+ 6478 6486 6527+ 6528+ 6555+ 6556 6549 6585+ 6586+ 6588+ 6589+ 10836+ 10837 6595+ 10828
        6600 6627+ 6628 6832+ 6833+ 6836+ 6838+ 6839+ 6854+ 6855+ 6858+ 6859+ 6860+ 9722+ 9723+ 9724+ 9725 6918 6953
        7144+ 7146 7202 7214 7235 7266+ 7267 7325+ 7418+ 7571 7556 7761 7801+ 7802 7825+ 7896 7901 7925+ 7959+ 8009+
        8011+ 8057+ 8059+ 8060+ 8061+ 8101+ 8102+ 8106+ 8146 8047 8176 8794 8800+ 8802+ 8804+ 8805+ 8807+ 8809 9080+
        9081+ 9086 9083 9278 9925
    """,
}
FLOOD_AREA = {
    "train": """
        1 10+ 1014 1000 1008+ 29+ 3026+ 35 1010 1012+ 1057 1016 1017 1018 1019 1023 1030 1031 1034+ 1058 1035 1038
        1040 1042 1043 1045 1048 1051 1053+ 1077 1054 1055 1056 1060 1062 1063 1064 1065+ 41 1068 1070 1072 1073+ 2007
        1078 1081 1082+ 3006 1087 12 17 2002 2008 2012 2017 2018 2022 2024 2026 2029 2031 2035 2037 2038 2039 2042
        2043 2045 2046 2047 21 22 27 3001 3002 3004 3007 3009 3010 3012+ 3050 3015 3018 3022 3023 3024+ 3041 3025 3030
        3031 3036 3038 3039 3051 3052 3055 3056 3062 3065 3068 3072 3075 3078 3082 3083 3085 3086 3088 3090 3091 3093+
        7 3097 3098 31 34 36 38 40 45 49 6 9
    """,
    "val": """
        1005 1015+ 1066 1033+ 3029 1039+ 1046+ 1075 1041+ 3033 1067+ 2 13 2023 2033 2041 2048 2049+ 3077 2051 3 30
        3035 3058 3061 3063 3064 3067 3071 3079 42 48
    """,
    "test": """
        0+ 3073+ 3087 1003 1020+ 3011+ 39 1021+ 43 1022 1027 1028 1029 1047 1069 1074 1083 20 2028 2030 25 3013 3016
        3045 3053 3054 3076 3080 33 37 4
    """,
}
DUBAI = {"train": "4+ 7+ 8 6", "val": "2 5", "test": "1+ 3"}

WHDLD_COLUMNS = 65
WHDLD = {
    "train": [
        (70, 49),
        (49, 14),
        (63, 49),
        (42, 49),
        (49, 28),
        (56, 49),
        (49, 42),
        (70, 35),
        (49, 35),
        (35, 49),
        (21, 49),
        (28, 0),
        (42, 7),
        (7, 14),
        (0, 49),
        (49, 56),
    ],
    "val": [(0, 21), (14, 21), (0, 14), (42, 42)],
    "test": [(14, 49), (56, 42), (35, 0), (7, 56)],
}
"""WHDLD's tiles are numbered row by row in one mosaic. A group is the 5 × 5 tiles from one of these corners."""
WHDLD_CLASSES = {
    "building": "#FF0000",
    "road": "#FFFF00",
    "pavement": "#C0C000",
    "vegetation": "#00FF00",
    "bare soil": "#808080",
    "water": "#0000FF",
}

Row = dict[str, str]


def iter_split_rows(splits: dict[str, str], prefix: str = "") -> Iterator[Row]:
    """Yield a row for each image id in `splits`, with `prefix` prepended. Ids joined by "+" form one group."""
    for split, text in splits.items():
        for group in " ".join(text.split()).replace("+ ", "+").split():
            for name in group.split("+"):
                yield {"id": prefix + name, "split": split, "group": f"g{group.partition('+')[0]}"}


def iter_whdld_rows() -> Iterator[Row]:
    """Yield a row for each tile of each block."""
    for split, corners in WHDLD.items():
        for (top, left), row, column in product(corners, range(5), range(5)):
            tile_number = (top + row) * WHDLD_COLUMNS + left + column + 1
            yield {"id": f"wh{tile_number:04}", "split": split, "group": f"b{top}_{left}"}


def copy_floodnet(source: Path, output_directory: Path) -> None:
    """Copy the chosen photos and masks of Supervised v1.0 at a quarter of their size, and any question file."""
    splits = {row["id"]: row["split"] for row in iter_split_rows(FLOODNET)}
    for file in find_files(source):
        is_mask = file.parent.name.endswith("-label-img")
        split = splits.get(file.stem.removesuffix("_lab"))
        if split and (is_mask or file.parent.name.endswith("-org-img")):
            target = output_directory / split / f"{split}-{'label' if is_mask else 'org'}-img" / file.name
            target.parent.mkdir(parents=True, exist_ok=True)
            with Image.open(source / file) as image:
                ImageOps.contain(
                    ImageOps.exif_transpose(image),
                    (1000, 1000),
                    Image.Resampling.NEAREST if is_mask else Image.Resampling.BOX,
                ).save(target, quality=90)
    for file in source.rglob("Training Question.json"):
        (output_directory / "Questions").mkdir(exist_ok=True)
        shutil.copyfile(file, output_directory / "Questions" / file.name)


def copy_whdld(source: Path, output_directory: Path) -> None:
    """Copy the chosen tiles. Their images are JPEG files, and their masks PNG files."""
    names = {row["id"] for row in iter_whdld_rows()}
    for file in find_files(source):
        if file.stem in names:
            target = output_directory / ("masks" if file.suffix == ".png" else "images") / file.name
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / file, target)


def main() -> None:
    """Write the tables, and refuse to replace any file."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    for name in ("floodnet", "whdld"):
        parser.add_argument(f"--{name}", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    tables = {
        "floodnet": iter_split_rows(FLOODNET),
        "flood-area": iter_split_rows(FLOOD_AREA),
        "dubai": iter_split_rows(DUBAI, "Tile "),
        "whdld": iter_whdld_rows(),
    }
    copy_functions = {
        name: copy for name, copy in (("floodnet", copy_floodnet), ("whdld", copy_whdld)) if getattr(options, name)
    }
    for name in (*(f"{name}-groups.csv" for name in tables), "whdld.yaml", *copy_functions):
        if (options.data / name).exists():
            parser.error(f"{options.data / name} exists. Move it, or choose another directory.")
    for name, rows in tables.items():
        write_csv(options.data / f"{name}-groups.csv", ["id", "split", "group"], rows)
    classes = [
        {
            "name": name,
            "colour": colour,
            "values": value,
            "kind": name if name in ("building", "road", "water") else "other",
        }
        for value, (name, colour) in enumerate(WHDLD_CLASSES.items(), 1)
    ]
    (options.data / "whdld.yaml").write_text(json.dumps({"name": "whdld", "classes": classes}, indent=1))
    for name, copy in copy_functions.items():
        copy(getattr(options, name), options.data / name)


if __name__ == "__main__":
    main()
