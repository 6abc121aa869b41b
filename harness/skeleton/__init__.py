"""The 17-joint human skeleton: joints, kinematics, keypoint layouts and resampling."""
