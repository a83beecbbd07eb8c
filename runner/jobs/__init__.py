"""Starting, following, stopping, restarting and diagnosing jobs."""
