"""Simulated videos over the synthetic town."""

import shutil
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from overflight import InputError, map_imagery
from overflight.data.camera_tags import read_camera_tags
from overflight.data.images import read_photo
from overflight.data.telemetry import parse_subtitles
from overflight.data.video import convert_frame, open_video
from overflight.demo.video import VideoPlan, encode_video, format_cues, write_subtitles, write_video_flight
from overflight.photogrammetry.video_frames import extract_frames, get_frame_filename
from support.stub_bundle import UTM_GEOREFERENCE
from support.synthetic_town import (
    HOUSES,
    UTM_CRS,
    create_town_mask,
    read_features,
    read_house_states,
    read_totals,
    render_textured_image,
)

PLAN = VideoPlan(altitude_m=110, width_px=320, speed=20, frame_rate=2)
TEXTURE = cv2.GaussianBlur(np.random.default_rng(0).integers(0, 256, (144, 1200, 3), np.uint8), (0, 0), 1.5)
TEXTURE = cv2.normalize(TEXTURE, None, 0, 255, cv2.NORM_MINMAX)


@pytest.fixture(scope="module")
def simulated_video(tmp_path_factory):
    path = tmp_path_factory.mktemp("video") / "DJI_0001.MP4"
    write_video_flight(path, render_textured_image(create_town_mask()), UTM_GEOREFERENCE["transform"], UTM_CRS, PLAN)
    return path


def write_pan(path, offsets_px, blurred_indices=(), *, has_subtitles=True, **encoder_options):
    """Write a video of 10 frames per second from 50 m, with a frame at each of `offsets_px` along `TEXTURE`."""
    frames = (
        cv2.blur(TEXTURE[:, offset : offset + 256], (9 if index in blurred_indices else 1, 1))
        for index, offset in enumerate(offsets_px)
    )
    encode_video(path, frames, 10, **encoder_options)
    if has_subtitles:
        positions = np.column_stack([np.full(len(offsets_px), 0.001), 30 + 0.283 * np.array(offsets_px) / 111_320])
        write_subtitles(path.with_suffix(".srt"), format_cues(positions, 50, 10), 10)
    return path


def remux_video(source_path, target_path, cues=(), **container_options):
    with av.open(source_path) as source, av.open(target_path, "w", options=container_options) as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        if cues:
            subtitle_stream = target.add_stream("mov_text")
            subtitle_stream.time_base = Fraction(1, 1000)
            subtitle_stream.codec_context.subtitle_header = b"[Script Info]\nScriptType: v4.00+\n"
        for packet in source.demux():
            if packet.dts is not None:
                packet.stream = stream
                target.mux(packet)
        for cue in cues:
            packet = av.Packet(len(cue.text).to_bytes(2) + cue.text.encode())
            packet.stream, packet.time_base, packet.duration = subtitle_stream, Fraction(1, 1000), 100
            packet.pts = packet.dts = round(1000 * cue.start_s)
            target.mux(packet)
    return target_path


def extract_frame_indices(path):
    (output_directory := path.with_suffix("")).mkdir()
    return [round(10 * time_s) for time_s in extract_frames(path, "id", output_directory).frame_times_s]


def test_map_imagery_video_counts_each_building_once(model, simulated_video, tmp_path):
    rows = map_imagery(simulated_video.parent, tmp_path, model)
    assert {centre: state for centre, (state, _) in read_house_states(tmp_path).items()} == {
        centre: state for centre, (state, _) in HOUSES.items()
    }
    assert rows[0]["image"] == "DJI_0001.MP4@00:00:00.000" and all(row["placed"] for row in rows)
    assert {row["image"] for row in read_features(tmp_path, "buildings")} <= {row["image"] for row in rows}
    assert read_totals(tmp_path)["flown"]["from"] == "2026-06-01T10:00:00"
    mtime_ns = (tmp_path / rows[0]["mask"]).stat().st_mtime_ns
    assert map_imagery(simulated_video, tmp_path, model) == rows
    assert (tmp_path / rows[0]["mask"]).stat().st_mtime_ns == mtime_ns
    map_imagery(simulated_video, tmp_path, model, remove=True)
    assert not list(tmp_path.rglob("*.jpg"))


@pytest.mark.parametrize("encoder_options", [{}, {"g": "250", "bf": "3", "preset": "veryfast"}])
def test_read_frame_any_order_returns_that_frame(tmp_path, encoder_options):
    with open_video(write_pan(tmp_path / "a.mp4", range(0, 160, 4), **encoder_options)) as video:
        for index in (25, 26, 39, 0, 10, 3, 19):
            frame = video.read_frame(index)
            assert video.get_frame_time(frame) == pytest.approx(index / 10)
            assert np.abs(convert_frame(frame) - TEXTURE[:, 4 * index :][:, :256].astype(int)).mean() < 12


@pytest.mark.parametrize("has_subtitles", [True, False])
def test_extract_frames_hover_adds_no_frames(tmp_path, has_subtitles):
    offsets = [*range(0, 300, 3), *[300] * 200, *range(300, 600, 3)]
    indices = extract_frame_indices(write_pan(tmp_path / "a.mp4", offsets, has_subtitles=has_subtitles))
    steps = np.diff([offsets[index] for index in indices])
    assert sum(100 <= index <= 300 for index in indices) <= 1
    assert steps.max() < 0.4 * 256 and len(indices) <= 11 and steps.sum() > 580


def test_extract_frames_blurred_frames_are_avoided(tmp_path):
    blurred_indices = {index for index in range(150) if index % 5 < 3 or 60 <= index < 75}
    indices = extract_frame_indices(write_pan(tmp_path / "a.mp4", range(0, 450, 3), blurred_indices))
    assert len(indices) >= 5 and blurred_indices.isdisjoint(indices)


def test_extract_frames_subtitle_track_gives_positions(tmp_path):
    path = write_pan(tmp_path / "a.mp4", range(0, 200, 5))
    cues = parse_subtitles(path.with_suffix(".srt").read_text())
    extracted = extract_frames(remux_video(path, tmp_path / "b.mov", cues), "id", tmp_path)
    frame_path = tmp_path / get_frame_filename(last_time_s := extracted.frame_times_s[-1])
    assert read_camera_tags(frame_path).position == pytest.approx((0.001, 30 + 14.15 * last_time_s / 111_320), abs=2e-6)
    assert read_photo(frame_path).shape == (144, 256, 3)


def test_map_imagery_video_without_positions_is_mapped_by_frame(model, tmp_path, caplog):
    rows = map_imagery(write_pan(tmp_path / "a.mp4", range(0, 200, 5), has_subtitles=False), tmp_path / "out", model)
    assert len(rows) >= 3 and all(row["status"] == "ok" and ".SRT" in row["not_placed_reason"] for row in rows)
    assert "a.mp4 has no GPS positions" in caplog.text and not (tmp_path / "out/situation.json").exists()


def test_map_imagery_cut_off_video_maps_remainder(model, tmp_path):
    path = write_pan(tmp_path / "a.mp4", range(0, 400, 5))
    content = remux_video(path, tmp_path / "b.mp4", movflags="faststart").read_bytes()
    (tmp_path / "b.mp4").write_bytes(content[: len(content) // 2])
    shutil.copy(tmp_path / "a.srt", tmp_path / "b.srt")
    path.write_bytes(path.read_bytes()[:-2000])
    (tmp_path / "playlist.mp4").write_text("ffconcat version 1.0\nfile b.mp4\n")
    rows = {row["image"]: row for row in map_imagery(tmp_path, tmp_path / "out", model)}
    assert all("cut off, or is not an MP4" in rows.pop(name)["reason"] for name in ("a.mp4", "playlist.mp4"))
    assert "cut off after 4 of 8 s" in rows.pop("b.mp4")["reason"]
    assert len(rows) >= 3 and all(row["status"] == "ok" and "latitude" in row for row in rows.values())


def test_map_imagery_subtitles_of_other_duration_are_not_used(model, tmp_path):
    write_pan(tmp_path / "b.mp4", range(0, 400, 2))
    path = write_pan(tmp_path / "a.mp4", range(0, 200, 5))
    correct_subtitles = (tmp_path / "a.srt").read_text()
    shutil.copy(tmp_path / "b.srt", tmp_path / "a.srt")
    error_row, *frame_rows = map_imagery(path, tmp_path / "out", model)
    assert "a.srt covers 20 s and the video 4 s, so it belongs to another video" in error_row["reason"]
    assert frame_rows and not any(row["placed"] for row in frame_rows)
    (tmp_path / "a.srt").write_text(correct_subtitles)
    rows = map_imagery(path, tmp_path / "out", model)
    assert read_totals(tmp_path / "out")["inputs"] == {"placed": len(rows), "not_placed": 0}
    shutil.copy(tmp_path / "b.srt", tmp_path / "a.srt")
    map_imagery(path, tmp_path / "out", model)
    assert read_totals(tmp_path / "out")["inputs"]["placed"] == len(rows)


def test_extract_frames_corrupt_bytes_give_frames_or_input_error(tmp_path):
    path = write_pan(tmp_path / "a.mp4", range(0, 60, 5), crf="40")
    content = np.frombuffer(path.read_bytes(), np.uint8)
    rng = np.random.default_rng(0)
    outcomes = set()
    for _ in range(40):
        corrupt_content = content.copy()
        corrupt_content[rng.integers(len(content) - 1200, len(content), 6)] = rng.integers(0, 256, 6)
        path.write_bytes(corrupt_content.tobytes())
        try:
            outcomes.add(bool(extract_frames(path, "id", tmp_path).frame_times_s))
        except InputError:
            outcomes.add("error")
    assert outcomes == {True, "error"}
