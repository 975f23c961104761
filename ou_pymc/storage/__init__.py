"""Saved fits as plain data, the migration of earlier formats, and fingerprints of jobs."""
