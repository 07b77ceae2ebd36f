"""Temporal processing: motion-compensated smoothing, tracks, alerts and findings."""
