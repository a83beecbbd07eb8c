"""Health checks, hardware probes and network measurements, taken on live nodes."""
