"""Settings small enough to train in a test."""

TINY = {
    "size": 64,
    "batch_size": 4,
    "device": "cpu",
    "precision": "fp32",
    "workers": 0,
    "network.backbone": "test_resnet",
    "network.pretrained": False,
    "network.channels": 32,
}


def flags(**settings):
    return [part for key, value in (TINY | settings).items() for part in ("--set", f"{key}={value}")]
