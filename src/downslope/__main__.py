"""`python -m downslope` is the `downslope` command."""

from downslope.tools.cli.main import main

main(prog_name="downslope")
