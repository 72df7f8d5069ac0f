"""Calibration data: files, datasets or the built-in corpus, as windows of token ids."""

from m3q.data.load import CalibrationSet, load_calibration

__all__ = ["CalibrationSet", "load_calibration"]
