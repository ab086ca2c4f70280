"""Subtitle telemetry. The cues are written for these tests, in the layouts that DJI's models use."""

from datetime import datetime

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from overflight.data.tables import decode_text
from overflight.data.telemetry import Cue, Telemetry, parse_subtitles

FRAME_SIZE = 1920, 1080
TIMING = "00:00:00,000 --> 00:00:01,000\n"
CLOCK = datetime(2026, 6, 1, 9, 5, 7)
DIALECTS = {
    "relative altitude": (
        '<font size="28">FrameCnt: 1, DiffTime: 20ms\n2026-06-01 09:05:07.120\n[iso: 100] [focal_len: 24.00] '
        "[latitude: 29.5] [longitude: -45.25] [rel_alt: 61.500 abs_alt: 80.100] </font>",
        {"height": 61.5, "altitude": 80.1, "focal": 0.693, "time": CLOCK},
    ),
    "focal length in tenths": (
        "2026-06-01 09:05:07,120,444\n[focal_len : 480] [latitude : 29.5] [longtitude : -45.25] [altitude: 412.0]",
        {"focal": 1.387, "time": CLOCK},
    ),
    "gimbal fields and zoom": (
        "[focal_len: 24.00] [dzoom_ratio: 2.00], [latitude: 29.5] [longitude: -45.25] "
        "[gb_yaw: -30.5 gb_pitch: -80.0 gb_roll: 0.0]",
        {"focal": 1.387, "yaw": -30.5, "pitch": -80, "roll": 0},
    ),
    "latitude first": (
        "2026.06.01 09:05:07\nGPS(29.5000,-45.2500,0.0M) BAROMETER:61.5M",
        {"height": 61.5, "time": CLOCK},
    ),
    "home point": (
        "HOME(-45.2400,29.4000) 2026.06.01 09:05:07\nGPS(-45.2500,29.5000,16) BAROMETER:61.5",
        {"height": 61.5, "time": CLOCK},
    ),
    "unpadded date": ("2026.6.1 9:5:7\nGPS(-45.2500,29.5000,16) Hb:61.5 Hs:60", {"height": 61.5, "time": CLOCK}),
    "one line": ("F/2.8, ISO 100, GPS (-45.2500, 29.5000, 17), D 20.00m, H 61.50m, H.S n/a", {"height": 61.5}),
    "gimbal triple": (
        "GPS (-45.250000, 29.500000, 15), HOME (-45.2, 29.4, -5.98m), D 9.70m, H 61.50m, H.S 2.00m/s, "
        "F.PRY (2.0°, -7.0°, 10.0°), G.PRY (-80.0°, 0.0°, 110.5°)",
        {"height": 61.5, "yaw": 110.5, "pitch": -80, "roll": 0},
    ),
}
SAMPLE_POSITIONS = {
    "MAVIC3.srt": (3.42, -3.37),
    "air2s.srt": (41.42, 2.23),
    "m2zoom.SRT": (31.45, 74.4),
    "matrice_300.srt": (36.61, -6.11),
    "mavic_2_style.SRT": (-20.25, 149.03),
    "mavic_air.SRT": None,
    "mavic_air2.srt": (41.42, 2.16),
    "mavic_mini.SRT": (48.08, -121.75),
    "mavic_pro.SRT": (-20.25, 149.03),
    "old_format.SRT": (-20.25, 149.03),
    "p4_rtk.SRT": (-34.24, -58.85),
    "p4p_sample.SRT": (47.47, 8.21),
}


def parse_telemetry(content):
    return Telemetry(parse_subtitles(decode_text(content)), FRAME_SIZE)


def create_track(positions):
    texts = (f"[latitude: {latitude}] [longitude: {longitude}]" for latitude, longitude in positions)
    return Telemetry([Cue(index, index + 1, text) for index, text in enumerate(texts)], FRAME_SIZE)


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_get_tags_each_dialect(dialect, encoding):
    text, expected_fields = DIALECTS[dialect]
    tags = parse_telemetry(f"1\n{TIMING}{text}\n\n".replace("\n", "\r\n").encode(encoding)).get_tags(0)
    tags.focal = tags.focal and round(tags.focal, 3)
    assert tags.model_dump(exclude_defaults=True) == expected_fields | {"position": (29.5, -45.25), "video_time_s": 0}


def test_get_tags_real_dialects(samples_directory):
    for name, expected_position in SAMPLE_POSITIONS.items():
        tags = parse_telemetry((samples_directory / "telemetry" / name).read_bytes()).get_tags(0.5)
        assert tags.position == (expected_position and pytest.approx(expected_position, abs=0.006)), name


def test_parse_subtitles_without_timing_lines_uses_clock():
    cues = parse_subtitles("1\n2026.06.01 09:05:07,393,525\n[latitude : 1]\n2\n2026.06.01 09:05:09,393\n[latitude : 2]")
    assert [(cue.start_s, cue.text[-2]) for cue in cues] == [(0, "1"), (2, "2")]


def test_interpolate_positions_four_decimals_are_smoothed():
    latitudes = 29.5 + 3e-5 * np.arange(30)
    telemetry = create_track([(f"{latitude:.4f}", -45.25) for latitude in latitudes])
    errors = telemetry.interpolate_positions(np.arange(30))[:, 0] - latitudes
    assert errors.std() < 0.5 * (latitudes.round(4) - latitudes).std()


def test_interpolate_positions_long_loss_of_fix_is_unknown():
    telemetry = create_track([(10, 179.999_991), (10, -179.999_991), *[(0, 0)] * 20, (10.001, -179.999)])
    positions = telemetry.interpolate_positions(np.array([0.25, 10, 22, 30]))
    np.testing.assert_allclose(positions[:, 1], [179.999_995_5, np.nan, -179.999, np.nan], rtol=0, atol=1e-6)


FRAGMENTS = [TIMING, "\n", "7\n", "99:99:99,999 --> ", "GPS(", "999999999", "-", ",", "9999.99.99 0:0:0", "\0"]
FRAGMENTS += [text[start : start + 60] for text, _ in DIALECTS.values() for start in range(0, len(text), 30)]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS).map(str.encode) | st.binary(max_size=8), max_size=40), st.floats(0, 1e5))
def test_parse_subtitles_fuzzed_input_gives_valid_tags(fragments, time_s):
    tags = parse_telemetry(b"".join(fragments)).get_tags(time_s)
    assert tags.position is None or (abs(tags.position[0]) <= 90 and abs(tags.position[1]) <= 180)
    assert tags.focal is None or tags.focal > 0
    assert type(tags).model_validate_json(tags.model_dump_json()) == tags


@pytest.mark.parametrize("fragment", ["1", "GPS(1,", "a:", "0:00:00,000 ", "G.PRY (1"])
def test_parse_subtitles_long_cue_is_truncated(fragment):
    (cue,) = parse_subtitles(f"{TIMING}x{fragment * 200_000}")
    assert len(cue.text) < 2000 and not Telemetry([cue], FRAME_SIZE).duration_s > 1
