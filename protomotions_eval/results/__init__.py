"""An evaluation's episodes, statistics and provenance, in memory and on disk."""
