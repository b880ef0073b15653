"""`append --cascade`: a cheap test for objects, fitted and judged on the user's photos (docs/cascade.md)."""
