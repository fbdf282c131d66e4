"""This release's number. A test keeps it equal to the package's."""

VERSION = "0.2.0"
