"""Models of Ultralytics, torchvision and transformers as `Detector`s. Each module imports only its own framework."""
