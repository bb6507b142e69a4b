"""Metrics, intervals, calibration, checks against shortcuts, and Grad-CAM."""
