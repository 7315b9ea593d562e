"""Makes a plan from the user's requests and the calibration statistics."""
