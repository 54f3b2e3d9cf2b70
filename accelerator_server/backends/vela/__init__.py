"""Vela, Arm's compiler for the Ethos-U, through its command-line interface."""
