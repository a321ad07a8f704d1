"""The two-stage detectors: Fast, Faster and Mask R-CNN, and IoU-Net."""
