"""Scoring of detections against ground truth."""
