"""Running a written model beside the NumPy reference, and explaining any difference."""
