"""Tracking of one person through a video's detections, whose order may differ in every frame."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby, pairwise
from operator import attrgetter

import numpy as np
import torch

from harness.formats.detections.schema import Array, Detection, VideoDetections
from harness.skeleton.keypoint_validation import select_confident_points
from harness.utils.errors import InputError

Track = list[Detection]
"""The detections of one person, in frame order."""

MIN_TRACK_FRACTION = 0.1
"""A track shorter than this fraction of the longest one does not make the choice ambiguous."""

# The maximum distance between a detection and the track that it continues, in units of the
# diagonal of the larger bounding box. It grows with the time since the track's last detection.
BASE_MATCH_RADIUS = 0.3
MATCH_RADIUS_PER_SECOND = 0.9
MAX_MATCH_RADIUS = 1.5
MAX_EXTRAPOLATION_SECONDS = 0.5

MAX_GAP_PER_DETECTION = 10
"""A track expires after this many frames without a match, times its number of detections."""

MAX_PEOPLE_PER_FRAME = 200
MAX_CHECKED_STEP_COUNT = 200

MIN_POINT_COUNT = 4
"""A detection with fewer confident keypoints is a false positive."""

logger = logging.getLogger(__name__)


def track_person(
    video: VideoDetections, person_ids: Sequence[int], fps: float, min_confidence: float
) -> Array:
    """Return one person's keypoints `(T, K, 2)` for every frame of `video`, NaN where missing.

    Args:
        person_ids: The person's track ids. It may be empty if only one person appears more than
            briefly.
        min_confidence: The threshold for the confidences of keypoints and of whole detections.
    """
    detections = _select_confident_detections(video.detections, min_confidence)
    detections.sort(key=attrgetter("frame"))
    if video.is_single_track:
        _check_continuity(detections, fps)
        tracks = {0: detections}
    else:
        tracks = _build_tracks(detections, fps)
    track = _select_track(tracks, person_ids, len(video.frames))
    points = np.full((len(video.frames), *track[0].points.shape), np.nan)
    frame_indices = [detection.frame - video.frames.start for detection in track]
    points[frame_indices] = [detection.points for detection in track]
    return points


def _select_confident_detections(
    detections: list[Detection], min_confidence: float
) -> list[Detection]:
    """Return the detections of real people, with points `(K, 2)` that are NaN if missing."""
    if not detections:
        raise InputError("no person was detected")
    shapes = {detection.points.shape for detection in detections}
    if len(shapes) > 1:
        raise InputError(f"the detections have different numbers of points: {sorted(shapes)}")
    stacked = torch.from_numpy(np.array([detection.points for detection in detections]))
    masked = select_confident_points(stacked, min_confidence).numpy()
    point_counts = np.isfinite(masked[..., 0]).sum(1)
    candidates = [
        detection._replace(points=points)
        for detection, points, point_count in zip(detections, masked, point_counts, strict=True)
        if point_count >= MIN_POINT_COUNT
    ]
    if not candidates:
        raise InputError(
            f"no person was detected: no detection has {MIN_POINT_COUNT} keypoints with nonzero "
            f"coordinates and a confidence of at least {min_confidence:g}"
        )
    if (best_score := max(detection.score for detection in candidates)) < min_confidence:
        raise InputError(
            f"the highest score of a detection is {best_score:g}, expected at least "
            f"{min_confidence:g}; pass a lower --min-confidence to use them"
        )
    return [detection for detection in candidates if detection.score >= min_confidence]


def _check_continuity(track: Track, fps: float) -> None:
    """Raise if most detections do not continue the previous one, as in an array of people."""
    stride = len(track) // MAX_CHECKED_STEP_COUNT + 1
    is_jump = [
        not _find_matches([track[index]], [[track[index - 1]]], fps)
        for index in range(1, len(track), stride)
    ]
    if 2 * sum(is_jump) > len(is_jump):
        raise InputError(
            "the body is at another position in most consecutive frames, so the first axis is "
            "people or unrelated images; expected the frames of one person"
        )


def _build_tracks(detections: list[Detection], fps: float) -> dict[int, Track]:
    """Group `detections`, which are sorted by frame, by track id.

    The detector's ids are used if all are present and unique per frame. Otherwise tracks are
    linked by distance and numbered from 0, from left to right, with the brief ones last.
    """
    keys = {(detection.frame, detection.track_id) for detection in detections}
    track_ids = {track_id for _, track_id in keys}
    # AlphaPose writes the id 0 for every person if its tracker is off.
    if len(keys) == len(detections) and None not in track_ids and track_ids != {0}:
        tracks_by_id = defaultdict(list)
        for detection in detections:
            tracks_by_id[detection.track_id or 0].append(detection)
        return dict(sorted(tracks_by_id.items()))

    tracks = _link_detections(detections, fps)
    min_length = MIN_TRACK_FRACTION * max(map(len, tracks))
    tracks.sort(key=lambda track: (len(track) < min_length, _compute_initial_x(track)))
    return dict(enumerate(tracks))


def _link_detections(detections: list[Detection], fps: float) -> list[Track]:
    """Link `detections` into tracks by greedy nearest-neighbor matching in each frame."""
    tracks: list[Track] = []
    active_tracks: list[Track] = []
    for frame, group in groupby(detections, key=attrgetter("frame")):
        unmatched = dict(enumerate(group))
        if len(unmatched) > MAX_PEOPLE_PER_FRAME:
            raise InputError(
                f"frame {frame} has {len(unmatched)} people; the limit is {MAX_PEOPLE_PER_FRAME}"
            )
        matches = _find_matches(list(unmatched.values()), active_tracks, fps)
        for index, track_index in matches:
            track = active_tracks[track_index]
            if index in unmatched and track[-1].frame != frame:
                track.append(unmatched.pop(index))
        new_tracks = [[detection] for detection in unmatched.values()]
        tracks += new_tracks
        # A false positive expires quickly, so it cannot capture a real person's detections.
        active_tracks = [
            track
            for track in active_tracks
            if frame - track[-1].frame <= MAX_GAP_PER_DETECTION * len(track)
        ]
        active_tracks += new_tracks
    return tracks


def _find_matches(detections: list[Detection], tracks: list[Track], fps: float) -> list[list[int]]:
    """Return the (detection, track) index pairs within the match radius, nearest first.

    The distance is to the track's last position or, if that is nearer, to the position that its
    velocity predicts.
    """
    if not tracks:
        return []
    frame = detections[0].frame
    current = np.array([detection.points for detection in detections])
    previous = np.array([track[-1].points for track in tracks])
    predicted = np.array([_extrapolate_points(track, frame, fps) for track in tracks])
    distances = np.minimum(
        _compute_distances(current, previous), _compute_distances(current, predicted)
    )
    diagonals = np.maximum(_compute_diagonals(current)[:, None], _compute_diagonals(previous))
    gap_seconds = (frame - np.array([track[-1].frame for track in tracks])) / fps
    radii = (BASE_MATCH_RADIUS + MATCH_RADIUS_PER_SECOND * gap_seconds).clip(max=MAX_MATCH_RADIUS)
    is_match = distances <= diagonals * radii
    pairs: list[list[int]] = np.argwhere(is_match)[distances[is_match].argsort()].tolist()
    return pairs


def _extrapolate_points(track: Track, frame: int, fps: float) -> Array:
    """Return the track's last points, translated at its last velocity toward `frame`."""
    last = track[-1]
    if len(track) == 1:
        return last.points
    steps = last.points - track[-2].points
    mean_step = np.nansum(steps, 0) / np.isfinite(steps).sum(0).clip(1)
    frame_count = min(frame - last.frame, MAX_EXTRAPOLATION_SECONDS * fps)
    return np.asarray(last.points + mean_step * frame_count / (last.frame - track[-2].frame))


def _compute_distances(first: Array, second: Array) -> Array:
    """Return the mean distance `(N, M)` over the keypoints that each pair of detections shares."""
    point_distances = np.linalg.norm(first[:, None] - second, axis=-1)
    point_counts = np.isfinite(point_distances).sum(-1)
    return np.where(point_counts, np.nansum(point_distances, -1) / point_counts.clip(1), np.inf)


def _compute_diagonals(points: Array) -> Array:
    """Return the diagonal of the bounding box of each detection in `points` `(N, K, 2)`."""
    return np.asarray(np.linalg.norm(np.nanmax(points, 1) - np.nanmin(points, 1), axis=-1))


def _compute_initial_x(track: Track) -> float:
    return float(np.nanmean(track[0].points[:, 0]))


def _select_track(tracks: dict[int, Track], person_ids: Sequence[int], frame_count: int) -> Track:
    """Return the joined tracks of `person_ids`, or the only main track. Else list the choices."""
    if person_ids and tracks.keys() >= set(person_ids):
        return _join_tracks(tracks, sorted(set(person_ids)))
    min_length = MIN_TRACK_FRACTION * max(map(len, tracks.values()))
    main_ids = [track_id for track_id, track in tracks.items() if len(track) >= min_length]
    if not person_ids and len(main_ids) == 1:
        if len(tracks) > 1:
            logger.warning("tracking person %d; the others appear only briefly", main_ids[0])
        return tracks[main_ids[0]]

    choices = " or ".join(_describe_track(track_id, tracks[track_id]) for track_id in main_ids[:10])
    if person_ids:
        unknown_id = min(set(person_ids) - tracks.keys())
        raise InputError(f"person {unknown_id} was not detected; pass --person {choices}")
    location = " in a single frame" if frame_count == 1 else ""
    raise InputError(f"{len(main_ids)} people were detected{location}; pass --person {choices}")


def _join_tracks(tracks: dict[int, Track], track_ids: list[int]) -> Track:
    detections = [detection for track_id in track_ids for detection in tracks[track_id]]
    detections.sort(key=attrgetter("frame"))
    for previous, current in pairwise(detections):
        if previous.frame == current.frame:
            raise InputError(
                f"--person must name tracks of one person, but two of {track_ids} "
                f"are both in frame {current.frame}"
            )
    return detections


def _describe_track(track_id: int, track: Track) -> str:
    frames = f"frames {track[0].frame} to {track[-1].frame}"
    return f"{track_id} ({frames}, first at x = {_compute_initial_x(track):.4g})"
