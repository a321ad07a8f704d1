"""The YOLO format: label rows and class names."""
