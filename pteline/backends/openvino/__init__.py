"""Private. The OpenVINO backend."""
