"""`python -m stepfeed` is the `stepfeed` command."""

from stepfeed.cli.app import main

if __name__ == "__main__":
    main()
