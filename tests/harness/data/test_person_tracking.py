"""Tests of the selection of one person among a video's detections."""

import numpy as np
import pytest

from harness import InputError
from harness.data.person_tracking import track_person
from harness.formats.detections.schema import Detection, VideoDetections

BODY = np.random.default_rng(0).uniform([100, 200], [160, 380], (17, 2))


def build_track(frames, x_offset, track_id=None, confidence=0.9, score=1.0):
    points = np.column_stack([BODY + np.array([x_offset, 0]), np.full(17, confidence)])
    return [Detection(frame, points, track_id, score) for frame in frames]


def track_offsets(detections, *person_ids):
    video = VideoDetections(detections=detections, frames=range(20))
    return track_person(video, person_ids, 30, 0.3)[:, 0, 0] - BODY[0, 0]


@pytest.mark.parametrize(
    ("track_ids", "person_ids"), [((1, 2), (1, 2)), ((None, None), (0, 1)), ((0, 0), (0, 1))]
)
def test_people_who_appear_in_turn_are_separate_tracks(track_ids, person_ids):
    detections = build_track(range(10), 0, track_ids[0])
    detections += build_track(range(10, 20), 800, track_ids[1])
    with pytest.raises(InputError, match="2 people were detected"):
        track_offsets(detections)
    offsets = track_offsets(detections, person_ids[1])
    np.testing.assert_allclose(offsets, [np.nan] * 10 + [800] * 10)
    np.testing.assert_allclose(track_offsets(detections, *person_ids), [0] * 10 + [800] * 10)


def test_array_of_people_is_not_read_as_frames():
    people = [build_track([index], 300 * index)[0] for index in range(3)]
    video = VideoDetections(detections=people, frames=range(3), is_single_track=True)
    with pytest.raises(InputError, match="the first axis is people"):
        track_person(video, [], 30, 0.3)


def test_simultaneous_tracks_cannot_be_joined():
    with pytest.raises(InputError, match="both in frame 5"):
        track_offsets(build_track(range(20), 0) + build_track(range(5, 20), 800), 0, 1)


@pytest.mark.parametrize("low_value", [{"confidence": 0.13}, {"score": 0.13}])
def test_detection_with_low_confidence_is_not_a_person(low_value):
    false_positives = build_track(range(20), 0, **low_value)
    np.testing.assert_allclose(track_offsets(false_positives + build_track(range(20), 800)), 800)
    with pytest.raises(InputError, match=r"is 0\.13, expected at least 0\.3"):
        track_offsets(false_positives)
