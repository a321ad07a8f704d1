"""`python -m assignkit`, which is also how `torchrun` and `accelerate launch` start it."""

from assignkit.cli import main

if __name__ == "__main__":
    main()
