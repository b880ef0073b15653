"""Checks that written models work with other runtimes, processors and programs."""
