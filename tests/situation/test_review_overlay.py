"""Matching and precedence of review decisions, in planar coordinates of 1 m."""

import random
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
import shapely
from shapely import LineString, Point, box

from overflight.analysis.states import State
from overflight.ops.lines import LineSamples
from overflight.situation.review import Decision, Reviews
from overflight.situation.review_overlay import ReviewOverlay

HOUSES = np.array([box(0, 0, 10, 10), box(14, 0, 24, 10), box(60, 0, 70, 10)])
MAIN_ROAD, SERVICE_ROAD, SIDE_ROAD = ROADS = np.array(
    [LineString([(0, 30), (100, 30)]), LineString([(0, 39), (100, 39)]), LineString([(50, 30), (50, -30)])]
)
FIRST_DAY = datetime(2026, 6, 1, 10, tzinfo=UTC)


def create_decisions(*pairs):
    return [
        Decision(review=review, outline=shape.wkt, reviewed_at=FIRST_DAY + timedelta(hours=index), seen_at=FIRST_DAY)
        for index, (review, shape) in enumerate(pairs)
    ]


def create_overlay(decisions, imagery_time=FIRST_DAY):
    reviews = Reviews.from_decisions(decisions).drop_undone_drawings()
    return ReviewOverlay(
        reviews.decisions, reviews.outlines, 1, 0, lambda shapes: np.full(len(shapes), imagery_time.timestamp())
    )


def review_houses(overlay):
    outlines = overlay.add_missed_buildings(HOUSES)
    return overlay.review_buildings(outlines, np.full(len(outlines), State.UNSURE))[1].tolist()


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        ([("flooded", box(-2, -2, 26, 12))], ["flooded", "flooded", None]),
        ([("dry", box(-2, -2, 17, 12))], ["dry", None, None]),
        ([("dry", Point(13, 5))], [None, "dry", None]),
        ([("flooded", HOUSES[0]), ("flooded", box(1, 1, 11, 11))], ["flooded", None, None]),
        ([("flooded", box(-2, -2, 26, 12)), ("undone", Point(5, 5))], [None, "flooded", None]),
        ([("not a building", box(60, 0, 63, 3))], [None, None, None]),
        ([("not a building", HOUSES[2]), ("water", box(-9, -9, 99, 1))], ["flooded", "flooded", "not a building"]),
        ([("flooded", box(-9, -9, 99, 19)), ("dry ground", box(-1, -1, 20, 11))], ["dry", "flooded", "flooded"]),
        ([("flooded", box(100, 0, 110, 10)), ("dry", box(101, 0, 111, 10))], [None, None, None, "dry"]),
        ([("flooded", box(100, 0, 110, 10)), ("undone", Point(105, 5))], [None, None, None]),
        ([("building", Point(32, 5)), ("dry", Point(32, 5)), ("undone", Point(33, 5))], [None, None, None, None]),
        ([("water", box(0, 0, 30, 10)), ("undone", box(0, 0, 30, 10))], [None, None, None]),
    ],
)
def test_review_buildings_marks_expected_buildings(pairs, expected):
    assert review_houses(create_overlay(create_decisions(*pairs))) == expected


@pytest.mark.parametrize(
    ("review", "state", "expected"),
    [
        ("dry", State.FLOODED, (State.FLOODED, "reopened")),
        ("dry", State.UNSURE, (State.UNSURE, "reopened")),
        ("dry", State.NOT_SEEN, (State.DRY, "dry")),
        ("dry ground", State.FLOODED, (State.FLOODED, "reopened")),
        ("flooded", State.DRY, (State.UNSURE, "reopened")),
        ("flooded", State.UNSURE, (State.FLOODED, "flooded")),
        ("not a building", State.FLOODED, (State.FLOODED, "not a building")),
    ],
)
def test_review_buildings_newer_imagery_reopens_disagreement(review, state, expected):
    overlay = create_overlay(create_decisions((review, HOUSES[0])), FIRST_DAY + timedelta(days=1))
    states, reviews = overlay.review_buildings(HOUSES, np.full(3, state))
    assert (states[0], reviews[0]) == expected


@pytest.mark.parametrize(
    ("pairs", "expected_counts"),
    [
        ([("flooded", LineString([(20, 30), (80, 30)]))], [61, 0, 0]),
        ([("flooded", LineString([(80, 26), (20, 26)]))], [61, 0, 0]),
        ([("flooded", SIDE_ROAD)], [0, 0, 61]),
        ([("closed", LineString([(43, 0), (57, 0)]))], [0, 0, 5]),
        ([("closed", Point(53, 0)), ("dry", SIDE_ROAD)], [0, 0, 5]),
        ([("closed", SIDE_ROAD), ("undone", LineString([(50, 30), (50, 0)]))], [0, 0, 30]),
        ([("water", box(10, 20, 20, 35)), ("dry", LineString([(0, 30), (15, 30)]))], [5, 0, 0]),
    ],
)
def test_review_road_samples_floods_expected_samples(pairs, expected_counts):
    samples = LineSamples.from_lines(ROADS, 1)
    overlay = create_overlay(create_decisions(*pairs))
    states = overlay.review_road_samples(samples, np.full(len(samples.points), State.DRY))[0]
    assert np.bincount(samples.line_indices, states == State.FLOODED).tolist() == expected_counts


def test_correct_water_applies_drawings_unless_imagery_is_newer():
    decisions = create_decisions(("water", box(5, 0, 20, 10)), ("dry ground", box(0, 0, 2, 10)))
    lake = np.array([box(0, 0, 10, 10)])
    assert shapely.equals(create_overlay(decisions).correct_water(lake)[0], box(2, 0, 20, 10)).tolist() == [True]
    assert create_overlay(decisions, FIRST_DAY + timedelta(days=1)).correct_water(lake)[0].tolist() == [*lake]


def test_review_buildings_any_order_of_decisions_gives_one_result():
    generator = random.Random(0)
    shapes = [*HOUSES, box(-2, -2, 26, 12), box(100, 0, 110, 10), box(101, 1, 111, 11)]
    labels = ["flooded", "dry", "undone", "not a building", "building", "water", "dry ground"]
    for _ in range(40):
        decisions = [
            Decision(
                review=generator.choice(labels),
                outline=generator.choice(shapes).wkt,
                reviewed_at=FIRST_DAY + timedelta(hours=generator.randrange(3)),
            )
            for _ in range(6)
        ]
        shuffled = generator.sample(decisions * 2, 12)
        assert review_houses(create_overlay(shuffled)) == review_houses(create_overlay(decisions))
