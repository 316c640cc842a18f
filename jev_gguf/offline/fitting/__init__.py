"""Fit parameters to labeled answers: temperatures for `calibrate`, and linear readouts for `learn`."""
