"""`python -m loopwise`."""

from loopwise.cli.main import main

main()
