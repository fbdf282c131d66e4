"""One module for each step between neighbouring revisions, named for the newer one. One class for each change."""
