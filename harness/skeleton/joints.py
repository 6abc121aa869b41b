"""The 17 joints in Human3.6M order, and the rest pose that all angles are relative to.

The rest pose is a T-pose with the palms down. Y is up, Z is forward, and X is the body's left.
"""

MODEL_FPS = 30
"""The frame rate of the inputs and outputs of pose methods."""

# fmt: off
_JOINTS = {  # name: (parent index, offset from the parent in millimeters)
    "pelvis":         (-1, (0, 0, 0)),
    "right_hip":      (0,  (-95, -80, 20)),
    "right_knee":     (1,  (0, -425, 0)),
    "right_ankle":    (2,  (0, -425, 0)),
    "left_hip":       (0,  (95, -80, 20)),
    "left_knee":      (4,  (0, -425, 0)),
    "left_ankle":     (5,  (0, -425, 0)),
    "spine":          (0,  (0, 130, 0)),
    "thorax":         (7,  (0, 150, 0)),
    "neck":           (8,  (0, 110, 0)),
    "head":           (9,  (0, 90, 0)),
    "left_shoulder":  (8,  (185, 70, 0)),
    "left_elbow":     (11, (285, 0, 0)),
    "left_wrist":     (12, (230, 0, 0)),
    "right_shoulder": (8,  (-185, 70, 0)),
    "right_elbow":    (14, (-285, 0, 0)),
    "right_wrist":    (15, (-230, 0, 0)),
}
# fmt: on
JOINT_NAMES = tuple(_JOINTS)
PARENT_INDICES = [parent for parent, _ in _JOINTS.values()]
REST_OFFSETS_MM = [offset for _, offset in _JOINTS.values()]
JOINT_COUNT = len(JOINT_NAMES)
JOINT_METRICS = tuple(f"geodesic_{name}_deg" for name in JOINT_NAMES)
"""The names of the per-joint geodesic error metrics."""

PELVIS = 0
SPINE = 7
THORAX = 8
NECK = 9
HEAD = 10

# The joint indices of each limb, from proximal to distal.
RIGHT_LEG = (1, 2, 3)
LEFT_LEG = (4, 5, 6)
LEFT_ARM = (11, 12, 13)
RIGHT_ARM = (14, 15, 16)
LIMBS = (RIGHT_LEG, LEFT_LEG, LEFT_ARM, RIGHT_ARM)

MIRROR_INDICES = [0, 4, 5, 6, 1, 2, 3, 7, 8, 9, 10, 14, 15, 16, 11, 12, 13]
"""The index of each joint's counterpart under left-right reflection."""

LEG_LENGTH_MM = 850
"""The distance from hip to ankle. Skeletons in unknown units are scaled to match it."""
