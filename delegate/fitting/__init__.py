"""`fit` and its last step, `export`: from a trained model to a file that a device takes whole."""
