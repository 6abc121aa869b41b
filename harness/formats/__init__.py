"""File readers and writers: rotations, BVH, keypoint detections, images, tensors and rows."""
