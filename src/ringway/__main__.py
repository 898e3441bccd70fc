"""`python -m ringway` is the `ringway` command."""

from ringway.cli import main

if __name__ == "__main__":
    main()
