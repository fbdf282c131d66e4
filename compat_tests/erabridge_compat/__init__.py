"""Reference peers of every revision. This package never imports the bridge, so it can judge it."""
