"""`fit`: from a trained float model to a file that a device takes whole."""
