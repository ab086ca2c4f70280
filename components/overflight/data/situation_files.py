"""The filenames of a situation, which `map` writes and `ask` and `import` read."""

SITUATION_FORMAT = 1
SITUATION_FILES = SITUATION_GPKG, SITUATION_JSON, SITUATION_HTML, SITUATION_KMZ, BUILDINGS_CSV = (
    "situation.gpkg",
    "situation.json",
    "situation.html",
    "situation.kmz",
    "buildings.csv",
)


def get_site_filename(kind: str, site_index: int) -> str:
    """Return the filename of the raster `kind`, `orthophoto` or `classes`. `site_index` 0 is the largest site."""
    return f"{kind}-{site_index + 1}.tif" if site_index else f"{kind}.tif"
