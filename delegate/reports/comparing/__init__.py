"""Where a device's numbers first differ."""
