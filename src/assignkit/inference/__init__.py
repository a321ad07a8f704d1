"""Running a trained model: batching, test-time augmentation, visualization and export."""
