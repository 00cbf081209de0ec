"""`python -m jaxcpc` is the `jaxcpc` command."""

from jaxcpc.cli import main

if __name__ == "__main__":
    main()
