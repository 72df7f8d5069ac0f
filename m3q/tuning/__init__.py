"""Calibration data, and rounding one layer well."""
