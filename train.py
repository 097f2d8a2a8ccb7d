"""The `otk` command line, for use in a checkout: `python train.py --help`."""

from otk.cli import main

if __name__ == "__main__":
    main()
