"""`python -m ppmodels`."""

from .cli.commands import main

main()
