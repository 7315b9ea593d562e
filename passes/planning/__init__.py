"""From what the user asks for (requests) and what calibration saw (evidence) to a plan."""
