"""Files that return final detections already, turned back into ordinary detectors."""
