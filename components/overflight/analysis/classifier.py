"""The one classifier of flood states, for photos, mosaics and blended flights. Shapes are in pixels."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely
from scipy.ndimage import grey_closing, grey_dilation, grey_opening

from overflight.analysis.states import State, StateEstimates
from overflight.analysis.thresholds import StateThresholds
from overflight.core.arrays import IGNORE, Array
from overflight.core.scheme import Scheme
from overflight.inference.bands import MIN_UNCERTAINTY, PredictionSource
from overflight.ops.lines import LineSamples, sample_unit_circle

ROAD_SAMPLE_STEP_M = 1
"""The distance between consecutive samples of a road."""
_SAMPLE_OFFSETS_M = np.vstack([[0, 0], sample_unit_circle(4), 2 * sample_unit_circle(8)])
"""The offsets of the points that are read around a road sample. The first five form its core."""
_CORE_POINT_COUNT = 5
_SMOOTHING_LENGTH = 5
"""In samples. A shorter run of one state takes the worse state around it."""
_WALL_DISTANCES_M, _NEARBY_DISTANCES_M = (1.5, 3), (6, 12)
_RING_POINT_COUNT, _ROOF_GRID_SIZE = 24, 7
_MIN_VISIBLE_FRACTION, _MIN_CLEAR_GROUND_FRACTION = 0.3, 0.9
_MIN_CONTACT_POINTS = 2
"""This many points on water are evidence of it. A single one may be a speck."""
_MAX_UNCERTAIN_FRACTION = 0.1
_UNCERTAIN_PROBABILITY_RANGE = 0.35, 0.65


class _PointValues(NamedTuple):
    """Class masks and probabilities at rows of points, each (rows, points)."""

    valid: Array
    roof: Array
    ground: Array
    """Visible ground that is neither a roof nor permanent water."""
    permanent: Array
    wet: Array
    """Water of any kind that is not known to be permanent."""
    flood: Array
    dry_road: Array
    water: Array
    """The class of kind water."""
    added_by_repair: Array
    uncertain: Array
    wet_probability: Array
    flood_probability: Array


@dataclass(frozen=True)
class FloodStateClassifier:
    """Classifies the buildings, roads and paths of one prediction. `ImageVerdict` builds on its states.

    Only flood water makes a feature flooded, but water of any kind keeps it from being dry.
    """

    prediction: PredictionSource
    scheme: Scheme
    thresholds: StateThresholds
    permanent_water: shapely.Geometry | None = None
    """The permanent water, buffered by the shoreline tolerance and prepared. None if the user gave no layer."""
    has_known_scale: bool = True

    @property
    def is_scale_trusted(self) -> bool:
        """Whether the thresholds hold at this image's scale. Otherwise nothing is surely dry."""
        return self.has_known_scale or self.thresholds.is_scale_robust

    def _sample_points(self, points: Array) -> _PointValues:
        scheme = self.scheme
        bands = self.prediction.sample_points(points)
        mask = bands.mask
        roof = np.isin(mask, scheme.get_kind_indices("building"))
        visible = ~np.isin(mask, [IGNORE, *scheme.canopy_indices]) & ~roof
        flood_probability = np.where(roof, bands.water_probability, bands.flood_water) / np.float32(100)
        flood = visible & (flood_probability >= 0.5)
        wet = np.isin(mask, scheme.surface_water_indices) | flood
        permanent = np.zeros_like(wet)
        if self.permanent_water is not None:
            permanent[wet] = shapely.contains_xy(self.permanent_water, *points[wet].T)
        road, water = (np.isin(mask, scheme.get_kind_indices(kind)) for kind in ("road", "water"))
        return _PointValues(
            valid=mask != IGNORE,
            roof=roof,
            ground=visible & ~permanent,
            permanent=permanent,
            wet=wet & ~permanent,
            flood=flood & ~permanent,
            dry_road=road & ~wet,
            water=water,
            added_by_repair=bands.added_by_repair,
            uncertain=bands.uncertainty >= MIN_UNCERTAINTY,
            wet_probability=np.maximum(flood_probability, bands.water_probability / np.float32(100)),
            flood_probability=flood_probability,
        )

    def classify_buildings(self, outlines: Array) -> tuple[StateEstimates, Array]:
        """Classify `outlines` from their roofs and the ground along their walls.

        Returns:
            The estimates, and a bool mask of the buildings that flood water surrounds.
        """
        interior_points, inside = _create_interior_points(outlines)
        interior = self._sample_points(interior_points)
        walls, nearby = (
            self._sample_points(np.hstack([self._create_ring_points(outlines, distance) for distance in distances_m]))
            for distances_m in (_WALL_DISTANCES_M, _NEARBY_DISTANCES_M)
        )
        visible = inside & (interior.roof | interior.ground)
        wall_weight = walls.ground.sum(axis=1).clip(max=4) / 4  # Downweight fewer than 4 visible points.
        roof_probability = _compute_masked_mean(interior.flood_probability, visible)
        # A roof looks flooded by its context, also beside a flood. Visibly dry ground all round overrules it.
        is_roof_overruled = (
            bool(self.thresholds.flood_area)
            & (roof_probability < self.thresholds.min_flooded_probability)
            & (walls.ground.mean(axis=1) >= _MIN_CLEAR_GROUND_FRACTION)
            & ~np.hstack([walls.wet, nearby.wet[:, :_RING_POINT_COUNT]]).any(axis=1)
        )
        flood_probability = np.maximum(
            roof_probability * ~is_roof_overruled,
            wall_weight * _compute_top_mean(walls.flood_probability, walls.ground, self.thresholds.wall_fraction),
        )
        roof_wetness = _compute_masked_mean(interior.wet_probability, visible) * ~is_roof_overruled
        wall_wetness = wall_weight * _compute_masked_mean(walls.wet_probability, walls.ground)
        if self.thresholds.flood_area:  # Far from all water, a roof counts only if it probably looks flooded.
            roof_wetness *= (roof_wetness >= 0.5) | walls.wet.any(axis=1) | nearby.wet.any(axis=1)
        flood_point_counts = np.hstack([walls.flood, nearby.flood, interior.flood & inside]).sum(axis=1)
        flooded = flood_probability >= self.thresholds.min_flooded_probability
        if self.scheme.surface_water_indices:  # A roof that merely looks flooded is not enough.
            flooded &= flood_point_counts >= _MIN_CONTACT_POINTS
        occluded = (_compute_masked_mean(visible, inside) < _MIN_VISIBLE_FRACTION / 2) & (
            walls.ground.mean(axis=1) < _MIN_VISIBLE_FRACTION
        )
        possibly_wet = np.maximum(roof_wetness, wall_wetness) >= self.thresholds.max_dry_probability
        possibly_wet |= np.hstack([walls.wet, interior.wet & inside]).sum(axis=1) >= _MIN_CONTACT_POINTS
        if not self.has_known_scale:  # The walls may be anywhere within the outer rings.
            possibly_wet |= flood_point_counts >= _MIN_CONTACT_POINTS
        uncertain_fraction = _compute_masked_mean(
            np.hstack([interior.uncertain, walls.uncertain]), np.hstack([inside & interior.valid, walls.valid])
        )
        estimates = self._select_states(
            flood_probability,
            flooded=flooded,
            unobserved=occluded | (_compute_masked_mean(interior.valid, inside) < 0.5),
            possibly_wet=possibly_wet,
            uncertain=uncertain_fraction > _MAX_UNCERTAIN_FRACTION,
        )
        surrounded = (
            (estimates.states == State.FLOODED)
            & (_compute_masked_mean(walls.wet, walls.ground) >= 0.9)
            & (_compute_masked_mean(nearby.wet, nearby.ground) >= 0.9)
        )
        return estimates, surrounded

    def _select_states(
        self, flood_probability: Array, *, flooded: Array, unobserved: Array, possibly_wet: Array, uncertain: Array
    ) -> StateEstimates:
        """Combine the bool masks into states. `uncertain` imagery supports neither sure state."""
        states = np.select(
            [flooded & ~uncertain, unobserved & ~flooded, possibly_wet | flooded | uncertain],
            [State.FLOODED, State.NOT_SEEN, State.UNSURE],
            State.DRY if self.is_scale_trusted else State.UNSURE,
        )
        return StateEstimates(
            states, np.where(uncertain, flood_probability.clip(*_UNCERTAIN_PROBABILITY_RANGE), flood_probability)
        )

    def _create_ring_points(self, outlines: Array, distance_m: float) -> Array:
        hulls = shapely.buffer(shapely.convex_hull(outlines), distance_m / self.prediction.pixel_m, quad_segs=2)
        fractions = np.arange(_RING_POINT_COUNT) / _RING_POINT_COUNT
        points = shapely.line_interpolate_point(shapely.get_exterior_ring(hulls)[:, None], fractions, normalized=True)
        return np.asarray(shapely.get_coordinates(points).reshape(-1, _RING_POINT_COUNT, 2))

    def sample_lines(self, lines: Array) -> LineSamples:
        """Sample `lines` every `ROAD_SAMPLE_STEP_M`, or every pixel if pixels are larger."""
        return LineSamples.from_lines(lines, max(1, ROAD_SAMPLE_STEP_M / self.prediction.pixel_m))

    def classify_roads(self, samples: LineSamples, bridges: Array) -> StateEstimates:
        """Classify each of the road `samples`. `bridges` is a bool mask over the sampled lines."""
        values = self._sample_points(samples.points[:, None] + _SAMPLE_OFFSETS_M / self.prediction.pixel_m)
        # Water next to a dry bridge deck is the river below, so it is excluded.
        on_deck = values.dry_road[:, :_CORE_POINT_COUNT].all(axis=1) | (
            bridges[samples.line_indices] & values.dry_road.any(axis=1)
        )
        states, flood_probability = self._classify_samples(
            values, values.ground & ~(on_deck[:, None] & values.water), always_observed=on_deck
        )
        over_water = (bridges[samples.line_indices] & (states == State.FLOODED)) | (values.permanent[:, 0] & ~on_deck)
        states[over_water] = State.UNSURE
        min_run_length = round(self.thresholds.min_flooded_road_m / ROAD_SAMPLE_STEP_M)
        return StateEstimates(_smooth_states(states, samples, min_run_length), flood_probability)

    def find_wet_samples(self, samples: LineSamples) -> Array:
        """Return a bool mask of the road `samples` that have possible non-permanent water around them."""
        values = self._sample_points(samples.points[:, None] + _SAMPLE_OFFSETS_M / self.prediction.pixel_m)
        return np.asarray((values.ground & (values.wet_probability >= self.thresholds.max_dry_probability)).any(axis=1))

    def classify_paths(self, lines: Array) -> Array:
        """Return the worst state along each of `lines`, which are short off-road paths such as building to road."""
        samples = self.sample_lines(lines)
        values = self._sample_points(samples.points[:, None] + _SAMPLE_OFFSETS_M / self.prediction.pixel_m)
        near_wall = values.roof.any(axis=1) & ((values.roof | values.ground).mean(axis=1) >= _MIN_VISIBLE_FRACTION)
        states = self._classify_samples(values, values.ground, always_observed=near_wall).states
        states[values.permanent[:, 0]] = State.UNSURE
        return np.maximum.reduceat(states, samples.offsets[:-1]) if len(lines) else states

    def _classify_samples(self, values: _PointValues, valid: Array, *, always_observed: Array) -> StateEstimates:
        """Classify each sample from the points of `values` where `valid` is set.

        Samples in the mask `always_observed` never become `NOT_SEEN`, however few valid points they have.
        """
        flood_probability = _compute_masked_mean(values.flood_probability, valid)
        possibly_wet = _compute_masked_mean(values.wet_probability, valid) >= self.thresholds.max_dry_probability
        possibly_wet |= ((values.wet & valid).sum(axis=1) >= _MIN_CONTACT_POINTS) | values.added_by_repair[:, 0]
        return self._select_states(
            flood_probability,
            flooded=(flood_probability >= self.thresholds.min_flooded_probability) & (valid.sum(axis=1) > 1),
            unobserved=(valid.mean(axis=1) < _MIN_VISIBLE_FRACTION) & ~always_observed,
            possibly_wet=possibly_wet,
            uncertain=_compute_masked_mean(values.uncertain, values.valid) > _MAX_UNCERTAIN_FRACTION,
        )


def _compute_masked_mean(values: Array, valid: Array) -> Array:
    return np.asarray((values * valid).sum(axis=1) / valid.sum(axis=1).clip(1))


def _compute_top_mean(values: Array, valid: Array, fraction: float) -> Array:
    """Return the mean of the largest `fraction` of the `valid` `values` in each row."""
    descending = -np.sort(-values * valid, axis=1)
    return _compute_masked_mean(descending, np.arange(values.shape[1]) < fraction * valid.sum(axis=1, keepdims=True))


def _create_interior_points(outlines: Array) -> tuple[Array, Array]:
    """Return a point grid over the bounding box of each of `outlines`, and a mask of the points inside it.

    The first point of each grid is always inside.
    """
    boxes = shapely.bounds(outlines).reshape(-1, 1, 4)
    fractions = (np.indices((_ROOF_GRID_SIZE, _ROOF_GRID_SIZE)).reshape(2, -1).T + 0.5) / _ROOF_GRID_SIZE
    points = boxes[..., :2] + fractions * (boxes[..., 2:] - boxes[..., :2])
    points[:, 0] = shapely.get_coordinates(shapely.point_on_surface(outlines))
    return points, shapely.intersects_xy(outlines[:, None], points[..., 0], points[..., 1])


def _smooth_states(states: Array, samples: LineSamples, min_run_length: int) -> Array:
    """Demote flooded runs of under `min_run_length` samples, and merge short runs into the worse `states` around them.

    No sample becomes dry.
    """
    padding = 2 * max(min_run_length, _SMOOTHING_LENGTH)
    padded_indices = np.arange(len(states)) + padding * (samples.line_indices + 1)
    padded_states = np.zeros(padded_indices.max(initial=0) + padding, np.uint8)
    padded_states[padded_indices] = states
    flooded = padded_states == State.FLOODED
    long_flooded_runs = grey_opening(flooded, min_run_length)
    long_flooded_runs[padded_indices] |= flooded[padded_indices] & (
        np.diff(samples.offsets)[samples.line_indices] <= _SMOOTHING_LENGTH
    )
    padded_states[flooded & ~long_flooded_runs] = State.UNSURE
    padded_states[(padded_states == State.UNSURE) & grey_dilation(long_flooded_runs, _SMOOTHING_LENGTH)] = State.FLOODED
    return np.asarray(grey_closing(padded_states, _SMOOTHING_LENGTH)[padded_indices], int)
