"""From files to batches: find, decode, bucket, cache, schedule. Knows no model."""
