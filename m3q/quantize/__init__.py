"""The main job: measure, solve for widths, tune layer by layer, publish."""
