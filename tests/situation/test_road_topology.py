"""Which roads join and lead out, for a user's layer and for traced roads. Coordinates are in pixels of 0.5 m."""

from contextlib import ExitStack
from itertools import pairwise

import numpy as np
import pytest
import shapely

from overflight.analysis.states import State
from overflight.bundle.bundle import Bundle
from overflight.situation.review import Decision, Reviews
from overflight.situation.site_states import SiteStates
from support.road_scenes import SiteFactory, create_line, draw_mask, get_access, measure_roads, to_wgs84
from support.synthetic_town import MAIN_STREET, SIDE_STREET

FLOOD = shapely.box(320, 255, 480, 345)
HOME, FLOODED_HOME = (365, 450), (435, 300)
"""`HOME` is dry, on the side street beyond `FLOOD`."""
TOWN = [MAIN_STREET, SIDE_STREET]
VIADUCT = {"bridge": "yes", "layer": "1"}


@pytest.fixture
def factory(model, tmp_path):
    with ExitStack() as exit_stack:
        yield SiteFactory(tmp_path, Bundle(model).manifest, exit_stack)


def get_lines(roads):
    return [road[0] if isinstance(road, tuple) else road for road in roads]


def create_town_site(factory, roads, visible_roads=None, **options):
    mask = draw_mask(get_lines(visible_roads or roads), [FLOOD], [HOME])
    return factory.create_site(mask, roads, **options)


def create_cross_road(tags, *columns):
    """Return a road along row 420 from edge to edge, which crosses the side street, split at `columns`."""
    columns = [-20, *columns, 620]
    return [(create_line((start, 420), (end, 420)), tags) for start, end in pairwise(columns)]


@pytest.mark.parametrize(
    ("roads", "expected"),
    [
        (create_cross_road({}), "open"),
        (create_cross_road(VIADUCT), "cut off"),
        (create_cross_road(VIADUCT, 400), "cut off"),
        (create_cross_road(VIADUCT, 402), "cut off"),
        (create_cross_road({"layer": "1", "highway": "motorway"}, 400), "cut off"),
        (create_cross_road({"tunnel": "yes"}, 400), "cut off"),
        ([(create_line((400, 420), (500, 420)), VIADUCT), create_line((500, 420), (620, 420))], "open"),
        ([(create_line((400, 420), (500, 420)), {"tunnel": "yes"}), create_line((500, 420), (620, 420))], "unknown"),
    ],
    ids=["at grade", "viaduct", "split viaduct", "split nearby", "layer only", "split tunnel", "abutment", "portal"],
)
def test_build_tables_level_decides_junction(factory, roads, expected):
    assert get_access(create_town_site(factory, TOWN + roads), HOME) == expected


def test_build_tables_viaduct_and_street_split_at_one_point_do_not_join(factory):
    street = [create_line((400, 200), (400, 420)), create_line((400, 420), (400, 470))]
    assert (
        get_access(create_town_site(factory, [MAIN_STREET, *street, *create_cross_road(VIADUCT, 400)]), HOME)
        == "cut off"
    )


def test_build_tables_two_bridges_merge_into_one_road(factory):
    bridges = [(create_line((400, 470), (470, 470)), VIADUCT), (create_line((400, 455), (470, 470)), VIADUCT)]
    assert get_access(create_town_site(factory, [*TOWN, *bridges, create_line((470, 470), (620, 470))]), HOME) == "open"


def test_build_tables_road_below_bridge_is_not_seen(factory):
    roads = TOWN + create_cross_road(VIADUCT)
    site = factory.create_site(draw_mask(get_lines(roads), houses=[HOME]), roads)
    assert get_access(site, HOME) == "unknown"


def test_build_tables_home_has_no_door_onto_motorway(factory):
    motorway = create_line((-20, 485), (620, 485)), {"highway": "motorway"}
    assert get_access(create_town_site(factory, [*TOWN, motorway]), HOME) == "cut off"


GRID = [create_line((-400, -300), (-400, 900), (1000, 900), (1000, -300)), create_line((-400, 200), (1000, 200))]
"""A main street that joins a ring road about 200 m beyond the imagery."""


@pytest.mark.parametrize(
    ("main_roads", "street_points", "expected"),
    [
        ([MAIN_STREET], [(400, 526)], "cut off"),
        ([MAIN_STREET], [(400, 540)], "open"),
        ([create_line((0, 200), (600, 200))], [(400, 520)], "open"),
        (GRID, [(400, 700)], "cut off"),
        (GRID, [(400, 900)], "open"),
        (GRID, [(400, 600), (200, 600), (200, 500)], "cut off"),
        ([create_line((-3000, 200), (620, 200))], [(400, 560)], "unknown"),
        (GRID[1:], [(400, 9000)], "open"),
    ],
    ids=["3 m beyond", "as far as others", "clipped", "inside ring", "joins ring", "returns", "ambiguous", "long"],
)
def test_build_tables_road_beyond_imagery_is_exit_only_if_it_leads_somewhere(
    factory, main_roads, street_points, expected
):
    site = create_town_site(factory, [*main_roads, create_line((400, 200), *street_points)])
    assert get_access(site, HOME) == expected


@pytest.mark.parametrize("row", [-300, -90_000])
def test_build_tables_layer_without_road_on_site_gives_unknown_access(factory, row):
    site = create_town_site(factory, [create_line((0, row), (600, row))], TOWN, safe_places=[shapely.Point(50, 50)])
    assert get_access(site, HOME) == "unknown" and not len(site.build_route_graph().nodes)
    assert site.messages == ["The safe place Shelter 0 has no road within 100 m, so it is not used."]


def test_build_tables_detour_beyond_imagery_gives_unknown_access(factory):
    street = create_line((400, 200), (400, 600), (700, 600), (700, 400), (560, 400), (560, 200))
    assert get_access(create_town_site(factory, [*GRID, street]), HOME) == "unknown"


@pytest.mark.parametrize(
    ("gap_px", "is_paved", "expected"),
    [(2, True, "open"), (8, True, "open"), (20, True, "cut off"), (9, False, "unknown")],
)
def test_build_tables_gap_in_layer_is_linked_if_short(factory, gap_px, is_paved, expected):
    roads = [MAIN_STREET, create_line((400, 200), (400, 498)), create_line((400, 498 + gap_px), (400, 540))]
    site = create_town_site(factory, roads, [*roads, create_line((400, 200), (400, 540))] if is_paved else roads)
    assert get_access(site, HOME) == expected


@pytest.mark.parametrize(
    ("water", "expected"),
    [
        ([shapely.box(330, 290, 380, 310)], "open"),
        ([shapely.box(330, 290, 380, 310), shapely.box(420, 290, 470, 310)], "cut off"),
    ],
)
@pytest.mark.parametrize("is_traced", [False, True])
def test_build_tables_roundabout_needs_one_dry_side(factory, water, expected, is_traced):
    ring = shapely.Point(400, 300).buffer(45).exterior
    roads = [
        MAIN_STREET,
        create_line((400, 200), (400, 255)),
        create_line(*ring.coords),
        create_line((400, 345), (400, 470)),
    ]
    site = factory.create_site(draw_mask(roads, water, [HOME]), None if is_traced else roads)
    assert get_access(site, HOME) == expected


@pytest.mark.parametrize(("has_crossover", "expected"), [(False, "cut off"), (True, "open")])
def test_build_tables_dual_carriageway_joins_only_at_crossover(factory, has_crossover, expected):
    roads = [*TOWN, create_line((430, 200), (430, 470)), *[create_line((400, 400), (430, 400))] * has_crossover]
    site = factory.create_site(draw_mask(roads, [shapely.box(320, 255, 414, 345)], [HOME]), roads)
    assert get_access(site, HOME) == expected


@pytest.mark.parametrize(("is_culvert", "expected"), [(True, "open"), (False, "cut off")])
@pytest.mark.parametrize("is_traced", [False, True])
def test_build_tables_stream_blocks_ford_but_not_culvert(factory, is_culvert, expected, is_traced):
    mask = draw_mask(TOWN, [shapely.box(0, 296, 600, 304)], [HOME], decks=[SIDE_STREET] * is_culvert)
    assert get_access(factory.create_site(mask, None if is_traced else TOWN), HOME) == expected


def test_build_tables_turning_loop_joins_own_line(factory):
    loop = create_line((400, 470), (400, 420), (500, 420), (500, 360), (400, 360), (400, 420))
    roads = [MAIN_STREET, create_line((400, 200), (400, 360)), shapely.reverse(loop)]
    site = factory.create_site(draw_mask(roads, [shapely.box(480, 375, 520, 405)], [HOME]), roads)
    assert get_access(site, HOME) == "open"


@pytest.mark.parametrize(
    ("point", "expected"), [((420, 480), "open"), ((410, 342), "cut off"), (FLOODED_HOME, "cut off")]
)
def test_build_tables_safe_place_in_flood_is_not_used(factory, point, expected):
    site = factory.create_site(draw_mask(TOWN, [FLOOD], [HOME, FLOODED_HOME]), TOWN, [shapely.Point(point)])
    assert get_access(site, HOME) == expected
    assert site.messages == ["The safe place Shelter 0 is in flood water, so it is not used."] * (expected != "open")


def test_build_tables_safe_place_beyond_imagery_makes_dead_end_an_exit(factory):
    site = create_town_site(
        factory, [*GRID, create_line((400, 200), (400, 700))], safe_places=[shapely.Point(410, 700)]
    )
    assert get_access(site, HOME) == "open"


@pytest.mark.parametrize(
    ("water", "min_flooded_m", "homes_cut_off"),
    [(FLOOD, 42, 1), (shapely.box(200, 250, 600, 430), 85, 1), (shapely.box(200, 300, 600, 520), 8, 0)],
    ids=["gap", "wide gap", "end"],
)
def test_build_tables_traced_road_into_water_is_flooded(factory, water, min_flooded_m, homes_cut_off):
    street = create_line((400, 200), (400, 495))
    roads = factory.create_site(draw_mask([MAIN_STREET, street], [water], [(365, 480)] * homes_cut_off)).build_tables()[
        "roads"
    ]
    flooded = roads.select_rows(roads["state"] == State.FLOODED)
    assert (
        len(flooded) == 1 and flooded["length_m"][0] >= min_flooded_m and flooded["homes_cut_off"][0] == homes_cut_off
    )


def test_build_tables_traced_short_remainders_of_flooded_street_are_kept(factory):
    mask = draw_mask(
        [MAIN_STREET, create_line((400, 200), (400, 400))], [shapely.box(200, 232, 600, 360)], [(365, 390)]
    )
    site = factory.create_site(mask)
    assert get_access(site, (365, 390)) == "cut off" and measure_roads(site)["flooded"] == pytest.approx(64, abs=5)


def test_build_tables_traced_road_that_stops_short_of_pond_is_dry(factory):
    lengths = measure_roads(factory.create_site(draw_mask(TOWN, [shapely.box(300, 492, 500, 520)])))
    assert lengths["flooded"] == lengths["unsure"] == 0


def test_build_tables_traced_road_through_open_water_is_unsure(factory):
    site = factory.create_site(draw_mask(TOWN, [FLOOD], [HOME], decks=[SIDE_STREET]))
    assert get_access(site, HOME) == "unknown" and measure_roads(site)["unsure"] == pytest.approx(45, abs=5)
    tables = site.build_tables()
    assert tables["roads"]["homes_unknown"].tolist() == (tables["roads"]["state"] == State.UNSURE).tolist()
    assert tables["water"]["homes_unknown"].sum() >= 1


@pytest.mark.parametrize(("end_row", "expected"), [(520, "open"), (514, "unknown"), (480, "cut off")])
def test_build_tables_traced_dead_end_is_exit_only_if_paved_to_edge(factory, end_row, expected):
    site = factory.create_site(draw_mask([MAIN_STREET, create_line((400, 200), (400, end_row))], [FLOOD], [HOME]))
    assert get_access(site, HOME) == expected


def test_build_tables_cache_is_reused_for_reviews_but_not_for_layers(factory, tmp_path, monkeypatch):
    cache_path, mask = tmp_path / "site.npz", draw_mask(TOWN, [FLOOD], [HOME, FLOODED_HOME])
    shapes = to_wgs84([create_line((400, 240), (400, 360)), shapely.Point(100, 160).buffer(10)])
    review = Reviews(decisions=[Decision(review="dry", outline=shape.wkt) for shape in shapes])
    roads = factory.read_roads(TOWN)
    expected = factory.create_site(mask, roads, review=review).build_tables()
    assert get_access(factory.create_site(mask, roads, cache_path=cache_path), HOME) == "cut off"
    with monkeypatch.context() as patch:
        patch.delattr(SiteStates, "trace_shapes")
        site = factory.create_site(mask, roads, cache_path=cache_path, review=review)
        assert get_access(site, HOME) == get_access(site, (100, 160)) == "open"
        for name, table in site.build_tables().items():
            assert (table.shapes == expected[name].shapes).all()
            np.testing.assert_equal(table.columns, expected[name].columns)
    assert measure_roads(factory.create_site(mask, [MAIN_STREET], cache_path=cache_path))["flooded"] == 0
