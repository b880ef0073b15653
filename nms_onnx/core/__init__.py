"""What every other folder needs: errors, limits, files, sessions, progress and timing."""
