"""`python -m accelerator_server`, the same as `accelerator-server`."""

from accelerator_server.cli import main

main()
