"""Recipe files: what a run trains, on what, and for how long."""
