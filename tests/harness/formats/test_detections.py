"""Tests of the keypoint readers: formats, frame order and invalid files."""

import json

import numpy as np
import pytest

from harness import InputError
from harness.formats.detections.frame_numbers import assign_frame_numbers
from harness.formats.detections.reader import read_detections

# Three frames of two people.
POINTS = np.random.default_rng(0).uniform(0.3, 1, (3, 2, 17, 3)).round(4)


def build_mmpose_people(people):
    return [
        {"keypoints": points[:, :2].tolist(), "keypoint_scores": points[:, 2].tolist()}
        for points in people
    ]


def build_ultralytics_people(people):
    return [
        {
            "name": "person",
            "keypoints": dict(zip(["x", "y", "visible"], points.T.tolist(), strict=True)),
        }
        for points in people
    ]


def build_alphapose_images(people_key, points_key):
    return {
        f"{frame}.jpg": {
            "version": "AlphaPose v0.3",
            people_key: [{points_key: points.ravel().tolist()} for points in POINTS[frame]],
        }
        for frame in (2, 0, 1)
    }


def build_coco(image_ids):
    return {
        "images": [
            {"id": image_id, "file_name": f"clip7/{frame:04d}.jpg"}
            for frame, image_id in enumerate(image_ids)
        ],
        "annotations": [
            {"image_id": image_id, "keypoints": points.ravel().tolist()}
            for image_id, people in zip(image_ids, POINTS, strict=True)
            for points in people
        ],
    }


JSON_VIDEOS = {
    "ultralytics": list(map(build_ultralytics_people, POINTS)),
    "alphapose-open": build_alphapose_images("people", "pose_keypoints_2d"),
    "alphapose-cmu": build_alphapose_images("bodies", "joints"),
    "coco-with-unordered-ids": build_coco([907, 15, 388]),
    "frame-id-before-image-id": [
        {"image_id": 9 - frame, "frame_id": frame, "instances": build_mmpose_people(people)}
        for frame, people in enumerate(POINTS)
    ],
}


@pytest.fixture
def read_json(tmp_path):
    def read_content(content):
        (tmp_path / "walk.json").write_text(json.dumps(content))
        (video,) = read_detections(tmp_path / "walk.json", 30)
        return video

    return read_content


def stack_points(video):
    return np.array(
        [
            [detection.points for detection in video.detections if detection.frame == frame]
            for frame in video.frames
        ]
    )


@pytest.mark.parametrize("format_name", JSON_VIDEOS)
def test_read_detections_groups_people_by_frame(read_json, format_name):
    assert np.array_equal(stack_points(read_json(JSON_VIDEOS[format_name])), POINTS)


@pytest.mark.parametrize("build_people", [build_mmpose_people, build_ultralytics_people])
def test_list_of_people_is_one_frame(read_json, tmp_path, build_people):
    people = build_people(POINTS[0])
    for content in people, {"meta_info": {}, "instance_info": people}:
        assert np.array_equal(stack_points(read_json(content)), POINTS[:1])
    assert len(read_json({"frames": people}).frames) == 2

    (tmp_path / "images").mkdir()
    for frame, content in enumerate([*map(build_people, POINTS), []], 8):
        (tmp_path / f"images/{frame}_cam2.json").write_text(json.dumps(content))
    (video,) = read_detections(tmp_path / "images")
    assert video.frames == range(8, 12)
    assert sorted(detection.frame for detection in video.detections) == [8, 8, 9, 9, 10, 10]


@pytest.mark.parametrize(
    ("extras", "track_id", "score"),
    [("", None, np.inf), ("0.8", None, 0.8), ("4", 4, np.inf), ("0.8 4", 4, 0.8)],
)
def test_read_detections_reads_ultralytics_labels(tmp_path, extras, track_id, score):
    for frame, people in enumerate(POINTS, 9):
        lines = [f"0 .5 .5 .2 .6 {' '.join(map(str, row.ravel()))} {extras}\n" for row in people]
        (tmp_path / f"take2_{frame}.txt").write_text("".join(lines))
    (video,) = read_detections(tmp_path)
    assert np.array_equal(stack_points(video), POINTS)
    assert video.detections[0][2:] == (track_id, score)


def test_array_with_person_axis_must_have_one_person(tmp_path):
    np.save(tmp_path / "walk.npy", POINTS[:, :1])
    (video,) = read_detections(tmp_path / "walk.npy")
    assert np.array_equal(stack_points(video), POINTS[:, :1])
    for array, message in (POINTS, "frames from people"), (POINTS[0].astype(str), "real numbers"):
        np.save(tmp_path / "walk.npy", array)
        with pytest.raises(InputError, match=message):
            read_detections(tmp_path / "walk.npy")


def test_mediapipe_confidence_is_visibility_and_not_depth(read_json, tmp_path):
    landmarks = np.random.default_rng(0).random((2, 33, 4))
    np.save(tmp_path / "walk.npy", landmarks)
    keys = "x", "y", "z", "visibility"
    results = [
        {"pose_landmarks": [[dict(zip(keys, point, strict=True)) for point in frame]]}
        for frame in landmarks.tolist()
    ]
    for video in read_json(results), *read_detections(tmp_path / "walk.npy"):
        assert np.array_equal(stack_points(video)[:, 0], landmarks[..., [0, 1, 3]])


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["10.jpg", "9.jpg", "12.jpg"], [10, 9, 12]),
        (["f_0007_1080p.png", "f_0008_1080p.png"], [7, 8]),
        (["cam04.0000.json", "cam04.0001.json", "cam04.0003.json"], [0, 1, 3]),
        (["1000.000000.png", "1000.033333.png", "1000.066667.png"], [0, 1, 2]),
        (["9.966667.png", "10.000000.png", "10.066667.png", "9.933333.png"], [1, 2, 4, 0]),
        ([f"{1403636579763555584 + 50_000_000 * index}.png" for index in (0, 1, 3)], [0, 1, 3]),
        ([0, 33, 67, 133], [0, 1, 2, 4]),
        ([0.0, 0.04, 0.08], [0, 1, 2]),
        ([0, 5, 10], [0, 5, 10]),
        ([1.0, 2.0], [1, 2]),
        (["photo.jpg"], [0]),
    ],
)
def test_assign_frame_numbers(labels, expected):
    assert assign_frame_numbers(labels, 30) == expected


@pytest.mark.parametrize(
    "labels", [["a_1.jpg", "b_2.jpg"], ["take1_5.jpg", "take2_6.jpg"], ["1.jpg", "01.jpg"]]
)
def test_assign_frame_numbers_rejects_several_videos(labels):
    with pytest.raises(ValueError, match="one video at a time"):
        assign_frame_numbers(labels, 30)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"layout": 17, "frames": []}, "`layout` must be a name"),
        ({"fps": "fast", "frames": []}, "`fps` must be a number"),
        ([{"keypoints": [[1, 2, 3]] * 17, "keypoint_scores": [1] * 17}], "the points are 3D"),
        ([{"keypoints": [[1, 2, 3, 1]] * 17}], "the points are 3D"),
        ([{"keypoints": [1] * 51, "frame_id": [1]}], "`frame_id` must be a number"),
        ([{"keypoints": [1] * 51, "idx": "left"}], "`idx` must be a number"),
        ([{"frame": frame} for frame in (139, 285, 632)], "typically 146 apart"),
    ],
)
def test_read_detections_names_cause(read_json, content, message):
    with pytest.raises(InputError, match=message):
        read_json(content)


@pytest.mark.parametrize("file_name", ["walk.mp4", "walk.MOV", "walk.mkv", "walk.avi"])
def test_read_detections_explains_how_to_get_keypoints_from_video(tmp_path, file_name):
    (tmp_path / file_name).write_bytes(b"\0\xff")
    with pytest.raises(InputError, match="run a detector first"):
        read_detections(tmp_path / file_name)
